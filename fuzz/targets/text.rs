//! The line-based formats (keys, notes, checkpoints, proofs, policies, witness requests and heads), leaves and tiles.
#![no_main]

use counterfoil_fuzz::{
    corpus::{read_doc_examples, write_seeds},
    round_trip::{check_exact_round_trip, check_text_round_trip},
    samples::{NOW, POLICY, PROOF, derive_key},
};
use counterfoil_log::search::HeadRefSet;
use counterfoil_verify::{
    Hash, Head, Policy, Proof, SignedCheckpoint, SigningKey, VerifierKey,
    leaf::{self, LeafHeader, Time},
    note::Note,
    proof::ProofExtra,
    record::Record,
    shard::Capability,
    tile::{self, Tile, TiledLog},
    witness::AddCheckpointRequest,
};
use serde_json::{Value, json};

const TARGET_NAME: &str = "text";
const HASH_BYTES: usize = size_of::<Hash>();

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    fuzz_leaf(data);
    fuzz_tile_contents(data);
    // A proof's extra line is base64, which a fuzzer mutates poorly, so the input is also used as its decoded bytes.
    if data.starts_with(b"counterfoil/proof/") {
        check_proof(&Proof { extra: Some(data.into()), ..PROOF.clone() });
    }
    if let Ok(text) = str::from_utf8(data) {
        fuzz_text(text);
    }
});

fn fuzz_leaf(data: &[u8]) {
    let Ok((header_bytes, _)) = leaf::split_leaf(data) else { return };
    let Ok(header) = LeafHeader::decode(header_bytes) else { return };
    assert_eq!(LeafHeader::decode(header.encode().as_bytes()), Ok(header));
    assert_eq!(serde_json::from_slice::<Value>(data).unwrap()["writer"], header.writer);
}

fn fuzz_tile_contents(data: &[u8]) {
    if let Ok(entries) = tile::parse_entries(Tile { level: None, index: 0, width: 2 }, data) {
        let mut bundle = Vec::new();
        for entry in entries {
            tile::push_entry(&mut bundle, entry).unwrap();
        }
        assert!(data.starts_with(&bundle));
    }
    let _ = tile::parse_hashes(Tile { level: Some(0), index: 0, width: 3 }, data);
}

fn fuzz_text(text: &str) {
    check_text_round_trip::<Hash>(text);
    check_text_round_trip::<Time>(text);
    check_text_round_trip::<HeadRefSet>(text);
    check_text_round_trip::<VerifierKey>(text);
    check_exact_round_trip::<Note>(text);
    check_exact_round_trip::<Record>(text);
    if let Ok(key) = SigningKey::from_secret_text(text) {
        assert_eq!(SigningKey::from_secret_text(&key.to_secret_text()).unwrap().verifier(), key.verifier());
    }
    if let Some(tile) = check_exact_round_trip::<Tile>(text) {
        let _ = tile.is_within_tree(u64::MAX);
        let _ = tile.index_range();
    }
    if let Some(request) = check_exact_round_trip::<AddCheckpointRequest>(text) {
        let _ = request.validate(&POLICY, &Head { size: request.old_size, root: Hash::default() });
    }
    if let Some(checkpoint) = check_exact_round_trip(text) {
        check_checkpoint(&checkpoint);
    }
    if let Some(policy) = check_text_round_trip(text) {
        check_policy(&policy);
    }
    if let Some(proof) = check_text_round_trip(text) {
        check_proof(&proof);
    }
}

fn check_checkpoint(checkpoint: &SignedCheckpoint) {
    let _ = POLICY.verify_checkpoint(checkpoint);
    let fetch_zero_tile = |tile: Tile| Ok::<_, counterfoil_verify::Error>(vec![0; tile.width as usize * HASH_BYTES]);
    if let Ok(mut log) = TiledLog::open(checkpoint.head(), fetch_zero_tile) {
        let _ = log.verify_bundle(0);
    }
}

fn check_policy(policy: &Policy) {
    let _ = policy.fingerprint();
    let _ = policy.describe_quorum();
    let _ = policy.min_cosigner_count();
    let _ = policy.describe_weakness(&POLICY, &[]);
    let _ = POLICY.describe_weakness(policy, &[]);
    let _ = policy.verify_checkpoint(&PROOF.checkpoint);
}

fn check_proof(proof: &Proof) {
    if let Ok(extra) = ProofExtra::from_proof(proof) {
        assert_eq!(Some(extra.encode()), proof.extra);
    }
    // The fuzzer cannot sign, so a valid proof must have the sample proof's body or none.
    if let Ok(verified) = POLICY.verify(proof)
        && let Some(body) = verified.body()
    {
        assert_eq!(Some(body), ProofExtra::from_proof(&PROOF).unwrap().body);
    }
    if let Ok(capability) = proof.to_string().parse::<Capability>() {
        let _ = capability.grant().id();
    }
}

fn seed_corpus() {
    write_seeds(TARGET_NAME, read_doc_examples("formats.md", "text"));

    let key = derive_key("holder");
    let hash = Hash::default();
    let extra = ProofExtra::from_proof(&PROOF).unwrap();
    let grant = json!({"grant": {
        "shard": "main", "epoch": 1, "record": hash, "token": 1, "nonce": hash, "request": hash,
        "holder": key.verifier(), "expires": NOW,
    }});
    let grant_body = grant.to_string();
    let capability_extra = ProofExtra { body: Some(grant_body.as_bytes()), records: Vec::new(), ..extra.clone() };
    write_seeds(TARGET_NAME, [extra.encode(), capability_extra.encode(), extra.leaf.into()]);

    let request = AddCheckpointRequest { old_size: 3, proof: PROOF.path.clone(), checkpoint: PROOF.checkpoint.clone() };
    write_seeds(TARGET_NAME, [PROOF.to_string(), request.to_string()]);
    write_seeds(TARGET_NAME, [key.verifier().to_string(), key.to_secret_text().to_string()]);
    write_seeds(TARGET_NAME, [NOW.to_string(), hash.to_string(), format!("{hash:.16}.4.{hash:.16}")]);

    let entry_bundle = b"\0\x01a\0\0".to_vec();
    let hash_tile = vec![1; 3 * HASH_BYTES];
    write_seeds(TARGET_NAME, [entry_bundle, hash_tile]);
    write_seeds(TARGET_NAME, ["tile/0/x001/234.p/8", "tile/entries/x018/x446/x744/x073/x709/x551/615"]);
}
