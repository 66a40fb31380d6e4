//! Records, and the roster derived from them. Each line of the input is a hexadecimal digit followed by a record's
//! JSON. The digit is a bit mask that selects the signers from [`KEYS`].
#![no_main]

use std::sync::LazyLock;

use counterfoil_fuzz::{
    corpus::write_seeds,
    replica::{SAMPLE_REPLICA, open_replica},
    round_trip::{check_exact_round_trip, check_text_round_trip},
    samples::{NOW, PROOF, derive_key},
};
use counterfoil_verify::{Hash, Policy, SigningKey, record::Record, roster::Roster};
use serde_json::{Value, json};

const TARGET_NAME: &str = "roster";
const MAX_INPUT_LINES: usize = 4;
const OWNER_MASK: u32 = 0b0001;
const WITNESS_MASK: u32 = 0b0100;
const ALL_SIGNERS_MASK: u32 = 0b1111;

/// The sample replica's owner, replica and witness keys, and a key that is not in its roster.
static KEYS: LazyLock<[SigningKey; 4]> = LazyLock::new(|| {
    let read_key = |file_name| SAMPLE_REPLICA.read_key(file_name);
    [read_key("owner.key"), read_key("replica.key"), read_key("witness.key"), derive_key("other")]
});
static ROSTER: LazyLock<Roster> =
    LazyLock::new(|| open_replica(&SAMPLE_REPLICA.copy_disk()).unwrap().store().metadata().roster.clone());

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| fuzz_records(&String::from_utf8_lossy(data)));

fn fuzz_records(text: &str) {
    let mut roster = ROSTER.clone();
    for record in text.lines().take(MAX_INPUT_LINES).filter_map(parse_signed_record) {
        assert_eq!(record.as_str().parse().as_ref(), Ok(&record));
        let _ = roster.count_missing_signatures(&record);
        let _ = record.erases_any_placement(&SAMPLE_REPLICA.chunk.origin, &(1..5));
        let is_added = roster.extend([record]);
        if is_added {
            check_roster(&roster);
        }
    }
}

fn check_roster(roster: &Roster) {
    // A policy with no witness has a quorum that cannot be met, so the parser must reject its text.
    let has_witness = roster.policy().witnesses().iter().any(|witness| witness.url.is_none());
    assert_eq!(check_text_round_trip::<Policy>(&roster.policy().to_string()).is_some(), has_witness);
    let _ = roster.get_trust_chain(&SAMPLE_REPLICA.chunk.origin);
    let _ = roster.descends_from(&SAMPLE_REPLICA.policy);
    for member in roster.members() {
        let _ = roster.get_credentials(&member.keys.replica);
    }
}

/// Parses one line of the input, and signs the record with the keys that its mask selects.
fn parse_signed_record(line: &str) -> Option<Record> {
    let signer_mask = line.chars().next()?.to_digit(16)?;
    let mut record = parse_unsigned_record(&line[1..])?;
    for (key_index, key) in KEYS.iter().enumerate() {
        if signer_mask & (1 << key_index) != 0 {
            record = record.signed_with(key);
        }
    }
    Some(record)
}

fn parse_unsigned_record(json: &str) -> Option<Record> {
    check_exact_round_trip(&format!("counterfoil/record/v1\n{json}\n\n"))
}

/// Builds an input that has each of `record_jsons` with the lowest signer mask that makes it valid.
fn build_valid_input(record_jsons: &[String]) -> String {
    let mut roster = ROSTER.clone();
    let mut input = String::new();
    'records: for json in record_jsons {
        for signer_mask in 1..=ALL_SIGNERS_MASK {
            let line = format!("{signer_mask:x}{json}");
            let is_added = roster.extend(parse_signed_record(&line));
            if is_added {
                input += &format!("{line}\n");
                continue 'records;
            }
        }
        panic!("no signer mask makes this seed record valid: {json}");
    }
    input
}

fn format_record(change: Value) -> String {
    json!({"time": NOW, "change": change}).to_string()
}

fn format_command(owner_record: Hash, command: Value) -> String {
    format_record(json!({"order": {"under": owner_record, "order": command}}))
}

fn compute_record_id(json: &str) -> Hash {
    parse_unsigned_record(json).unwrap().id()
}

fn seed_corpus() {
    for record in &SAMPLE_REPLICA.records {
        let json = record.as_str().lines().nth(1).unwrap();
        write_seeds(TARGET_NAME, [format!("{OWNER_MASK:x}{json}")]);
    }
    write_membership_seeds();
    write_shard_seeds();
}

fn write_membership_seeds() {
    let [_, replica, _, other] = KEYS.each_ref().map(SigningKey::verifier);
    let keys = json!({"replica": other, "witness": derive_key("counterfoil/other/witness").cosignature_verifier()});
    let retirement = json!({"key": replica, "heads": [PROOF.checkpoint]});
    let checkpoint = json!({"origin": SAMPLE_REPLICA.chunk.origin, "size": 9, "root": Hash::default()});
    let commands = [
        json!({"admit": {"keys": keys, "role": "witness"}}),
        json!({"admit": {"keys": keys, "role": "witness", "replaces": retirement}}),
        json!({"retire": retirement}),
        json!({"outside_witness": {"key": keys["witness"], "url": "https://witness.example"}}),
        json!({"erase": {"reason": "asked", "placements": [{"within": checkpoint, "indexes": [[2, 3], [4, 6]]}]}}),
    ];
    write_seeds(
        TARGET_NAME,
        commands.map(|command| build_valid_input(&[format_command(ROSTER.cluster_id(), command)])),
    );

    let invite_command = json!({"invite": {"key": other, "role": "writer", "issuer": replica, "expires": NOW}});
    let invite = format_command(ROSTER.cluster_id(), invite_command);
    let join = format_record(json!({"join": {"invite": compute_record_id(&invite), "keys": keys}}));
    write_seeds(TARGET_NAME, [build_valid_input(&[invite, join])]);
}

fn write_shard_seeds() {
    let [owner_key, _, witness_key, other_key] = &*KEYS;
    let owners = [owner_key.verifier(), other_key.verifier()];
    let retained_commands: Vec<_> =
        SAMPLE_REPLICA.records.iter().filter(|record| record.command().is_some()).map(Record::id).collect();
    let owner_record = format_record(
        json!({"owners": {"previous": [ROSTER.cluster_id()], "owners": owners, "keeps": retained_commands}}),
    );
    let format_epoch = |number: u64, previous: Option<Hash>| {
        let command = json!({"epoch": {
            "shard": "main", "epoch": number, "token": number, "previous": previous, "overrules": [], "forced": false,
            "reason": "A start.", "key": derive_key(&format!("epoch-{number}")).verifier(), "custody": "file",
            "fence": "embedded", "cut": [], "stewards": owners, "evidence": [], "unchecked": [],
            "group": [{"name": "replica-1", "witness": witness_key.cosignature_verifier(), "mints": true}],
            "thresholds": {"m_code": 1, "n_code": 1, "m_pol": 2, "n_pol": 2},
        }});
        format_command(compute_record_id(&owner_record), command)
    };
    let first_epoch = format_epoch(1, None);
    let second_epoch = format_epoch(2, Some(compute_record_id(&first_epoch)));
    let activation = format_record(json!({"activate": {"epoch": compute_record_id(&second_epoch), "ballot": [1, 1]}}));
    let epoch_input = build_valid_input(&[owner_record, first_epoch, second_epoch]);
    let directive =
        format_record(json!({"direct": {"shard": "main", "basis": 1, "act": {"kill": {"purpose": "pay"}}}}));
    write_seeds(
        TARGET_NAME,
        [format!("{epoch_input}{WITNESS_MASK:x}{activation}"), format!("{OWNER_MASK:x}{directive}")],
    );
}
