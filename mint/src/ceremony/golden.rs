//! The entries that a ceremony logs, as release 0.1.0 writes them.

use counterfoil_api::CeremonyReport;
use counterfoil_verify::shard::Ballot;

use super::post_check::CEREMONY_REPORT_KIND;
use crate::{
    golden::{assert_lines, create_hash, create_record, round_trip_json},
    history::HANDOVER_KIND,
    member::build_activation_record,
};

#[test]
fn ceremony_entries_keep_their_kinds_and_json() {
    let lines = [
        round_trip_json([counterfoil_shard::SYSTEM_WRITER, HANDOVER_KIND, CEREMONY_REPORT_KIND].map(String::from)),
        round_trip_json(CeremonyReport { record: create_hash(1), evidence: vec!["step 5".into(), "step 6".into()] }),
        round_trip_json(build_activation_record(&create_record(), Ballot { round: 7, boot_id: 8 })),
    ];
    assert_lines("ceremony.jsonl", &lines);
}
