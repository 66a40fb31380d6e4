//! The quarantine verdict, as release 0.1.0 logs it. Replicas find a logged verdict by recomputing its id.

use counterfoil_api::QuarantinedBatch;
use counterfoil_verify::shard::EpochNumber;

use super::encode_verdict;
use crate::golden::{assert_lines, create_hash};

#[test]
fn quarantine_verdict_keeps_its_json() {
    let batch = QuarantinedBatch {
        batch: create_hash(1),
        epoch: EpochNumber(2),
        origin: "counterfoil/shard:main/00".into(),
        first: 3,
        entries: 4,
        superseded_by: create_hash(5),
        was_final: true,
        verdict: Some(create_hash(6)),
    };
    let json = String::from_utf8(encode_verdict("main", &batch, create_hash(7))).unwrap();
    assert_lines("quarantine-verdict.jsonl", &[json]);
}
