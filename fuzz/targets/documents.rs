//! JSON documents: bundles, fork evidence, invitations, shard requests, and the calls that agents send to a broker.
#![no_main]

use std::sync::LazyLock;

use counterfoil_api::CeremonyPlan;
use counterfoil_broker::{
    approval,
    params::Param,
    protocol::{Call, Reply},
    record::Record,
    request::{Action, Request, SqlAction},
    rules::Rules,
    shares::{self, Share},
};
use counterfoil_fuzz::{
    corpus::{read_doc_examples, write_seeds},
    round_trip::{check_json_round_trip, to_json},
    samples::{NOW, POLICY, PROOF, derive_key},
};
use counterfoil_log::Invitation;
use counterfoil_mint::ShardRequest;
use counterfoil_shard::{
    entry::Entry,
    ledger,
    signer::{Ack, SignPayload, SignRequest},
};
use counterfoil_verify::{
    Hash, Policy,
    broker::Step,
    bundle::{self, BundleMatch, BundleTrailer},
    fork::Fork,
    proof::ProofExtra,
    query::Query,
    receipt,
    shard::{EpochNumber, FencingToken, Grant, Redemption},
};
use serde_json::json;

const TARGET_NAME: &str = "documents";
/// The number of lines in the signed text of a [`SignRequest`].
const SIGNED_LINE_COUNT: usize = 8;
const RULES_TOML: &str =
    "version = 1\nscopes.shop.read.role = 'r'\nrules = [{ action = 'allow', sql = '*', verbs = ['select'] }]";

static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::parse(RULES_TOML).unwrap());
static FORK_POLICY: LazyLock<Policy> =
    LazyLock::new(|| read_doc_examples("formats.md", "text fork-policy")[0].parse().unwrap());

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    fuzz_log_documents(data);
    fuzz_bundle(data);
    fuzz_shard_documents(data);
    fuzz_broker_documents(data);
    fuzz_broker_call(data);
});

fn fuzz_log_documents(data: &[u8]) {
    if let Some(fork) = check_json_round_trip::<Fork>(data) {
        let _ = FORK_POLICY.verify_fork(&fork);
    }
    if let Some(invitation) = check_json_round_trip::<Invitation>(data) {
        let _ = invitation.get_issuer();
    }
}

fn fuzz_bundle(data: &[u8]) {
    let mut lines = data.split(|byte| *byte == b'\n');
    let Some(header) = lines.next().and_then(check_json_round_trip) else { return };
    let Ok(mut verifier) = POLICY.begin_bundle(&header) else { return };
    for bundle_match in lines.clone().filter_map(check_json_round_trip) {
        let _ = verifier.verify_match(&bundle_match);
    }
    if let Some(trailer) = lines.next_back().and_then(check_json_round_trip) {
        let _ = verifier.finish(&trailer);
    }
}

fn fuzz_shard_documents(data: &[u8]) {
    check_json_round_trip::<CeremonyPlan>(data);
    check_json_round_trip::<Entry>(data);
    match check_json_round_trip(data) {
        Some(ShardRequest::Mint(request) | ShardRequest::Sign(request)) if request.validate().is_ok() => {
            let line_count = request.to_signed_text().split_terminator('\n').count();
            assert_eq!(line_count, SIGNED_LINE_COUNT, "a field of a valid request contains a line break");
            let _ = request.payload.to_signing_input("origin");
        }
        Some(ShardRequest::Redeem(redemption)) => {
            let _ = ledger::build_redemption_message(&redemption).is_valid();
        }
        _ => {}
    }
}

fn fuzz_broker_documents(data: &[u8]) {
    check_json_round_trip::<Share>(data);
    check_json_round_trip::<Reply>(data);
    if let Some(record) = check_json_round_trip::<Record>(data) {
        let _ = approval::has_valid_signature(&record);
    }
}

fn fuzz_broker_call(data: &[u8]) {
    let action = match check_json_round_trip(data) {
        Some(Call::Sql(call)) => {
            let Ok(params) = Param::from_json_values(&call.params, &call.types) else { return };
            Action::Sql(SqlAction { database: call.database, scope: call.scope, statement: call.statement, params })
        }
        Some(Call::Lease { lease, .. }) => Action::Lease(lease),
        Some(Call::Tool(tool)) => Action::Tool(tool),
        _ => return,
    };
    let request = Request::new("agent", action, None);
    let Ok(digest) = request.compute_digest() else { return };
    let decoded_request: Request = check_json_round_trip(to_json(&request).as_bytes()).unwrap();
    assert_eq!(decoded_request.compute_digest().unwrap(), digest);
    let _ = RULES.evaluate_request(&request);
}

fn seed_corpus() {
    write_seeds(TARGET_NAME, read_doc_examples("formats.md", "json"));
    write_seeds(TARGET_NAME, read_doc_examples("broker.md", "json"));
    write_log_seeds();
    write_shard_seeds();
    write_broker_seeds();
}

fn write_log_seeds() {
    let extra = ProofExtra::from_proof(&PROOF).unwrap();
    let body = extra.body.unwrap();
    let query = Query::try_from(vec![("where".into(), "order>1".into())]).unwrap();
    let header = json!({
        "format": bundle::FORMAT, "at": NOW, "query": query, "checkpoints": [PROOF.checkpoint],
        "records": extra.records,
    });
    let bundle_match = BundleMatch {
        id: receipt::id(body).unwrap(),
        receipt: String::from_utf8_lossy(body).into(),
        leaf: String::from_utf8_lossy(extra.leaf).into(),
        salt: extra.salt,
        checkpoint: 0,
        index: PROOF.index,
        path: PROOF.path.clone(),
    };
    let bundle = [to_json(&header), to_json(&bundle_match), to_json(&BundleTrailer { receipts: 1 })].join("\n");
    let issuer_url = "https://replica.example".into();
    let invitation = Invitation::new(Hash::default(), issuer_url, extra.records[1].clone(), &derive_key("holder"));
    write_seeds(TARGET_NAME, [bundle, to_json(&invitation)]);
}

fn write_shard_seeds() {
    let key = derive_key("holder");
    let hash = Hash::default();
    let payloads = [
        SignPayload::Capability { request: hash, holder: key.verifier().clone(), ttl_seconds: 60 },
        SignPayload::Checkpoint { head: PROOF.checkpoint.head(), old_size: 1, proof: PROOF.path.clone() },
        SignPayload::Mac("YQ==".into()),
    ];
    let grant = Grant {
        shard: "main".into(),
        epoch: EpochNumber::FIRST,
        record: hash,
        token: FencingToken(1),
        nonce: hash,
        request: hash,
        holder: key.verifier().clone(),
        expires: NOW,
    };
    let mut requests = vec![
        ShardRequest::Redeem(Redemption::new(&key, grant, hash, "attempt")),
        ShardRequest::Ack(Ack::new(&key, "main", hash)),
    ];
    for payload in payloads {
        requests.push(ShardRequest::Sign(SignRequest::new(&key, NOW, ["main", "pay"], Some("x".into()), payload)));
    }
    write_seeds(TARGET_NAME, requests.iter().map(to_json));
    write_seeds(TARGET_NAME, [to_json(&CeremonyPlan::default())]);
}

fn write_broker_seeds() {
    let shares = shares::split_password("shop", "password", &["a".into(), "b".into()], 2).unwrap();
    write_seeds(TARGET_NAME, [to_json(&Record::new(Step::Evaluated)), to_json(&shares[0])]);
    let calls = [
        json!({"tool": {"server": "notes", "name": "add", "params": {"a": [1]}}}),
        json!({"lease": {"lease": {"database": "shop", "scope": "read", "seconds": 5}}}),
        json!({"sql": {
            "database": "shop", "scope": "read", "statement": "/* /* é */ */ -- a\n(select $1)",
            "params": [[["a\"", null]], {"b": 1}, 1.5, true], "types": ["text[]", "jsonb"],
        }}),
    ];
    write_seeds(TARGET_NAME, calls.iter().map(to_json));
}
