//! The examples in docs/formats.md, recomputed as an independent implementation would: with SHA-256, base64 and
//! Ed25519, and none of Counterfoil's code.

use base64::prelude::{BASE64_STANDARD, Engine};
use const_hex::encode as encode_hex;
use ed25519_dalek::{Signature, VerifyingKey};
use sha2::{Digest, Sha256};

use crate::formats_page::{decode_hex, get_example, get_example_value};

pub const EXAMPLE_PROOF: &str = include_str!("../../example/refund.tlog-proof");
const EXAMPLE_POLICY: &str = include_str!("../../example/trust.policy");
const COSIGNATURE_KEY_TYPE: u8 = 4;

fn decode_base64(encoded: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(encoded).unwrap()
}

fn compute_sha256(parts: &[&[u8]]) -> Vec<u8> {
    Sha256::digest(parts.concat()).to_vec()
}

fn hash_children(left: &[u8], right: &[u8]) -> Vec<u8> {
    compute_sha256(&[&[1], left, right])
}

fn compute_crc32(bytes: &[u8]) -> [u8; 4] {
    let mut crc = u32::MAX;
    for byte in bytes {
        crc ^= u32::from(*byte);
        for _ in 0..8 {
            crc = (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
        }
    }
    (!crc).to_le_bytes()
}

fn extract_between<'a>(text: &'a str, prefix: &str, suffix: &str) -> &'a str {
    let (_, rest) = text.split_once(prefix).unwrap_or_else(|| panic!("{prefix:?} is not in {text:?}"));
    let (value, _) = rest.split_once(suffix).unwrap_or_else(|| panic!("{suffix:?} is not in {rest:?}"));
    value
}

/// Returns the first string value of `key` in compact JSON.
fn extract_json_string<'a>(json: &'a str, key: &str) -> &'a str {
    extract_between(json, &format!("\"{key}\":\""), "\"")
}

fn get_path_hash(label: &str) -> Vec<u8> {
    decode_base64(&get_example_value("path", label))
}

struct PublicKey {
    name: String,
    key_id: Vec<u8>,
    key_type: u8,
    bytes: Vec<u8>,
}

impl PublicKey {
    fn parse(vkey: &str) -> Self {
        let [name, hex_id, encoded] = Vec::from_iter(vkey.splitn(3, '+'))[..] else { panic!("not a vkey: {vkey}") };
        let material = decode_base64(encoded);
        assert_eq!(hex_id, encode_hex(&compute_sha256(&[name.as_bytes(), b"\n", &material])[..4]));
        Self { name: name.into(), key_id: decode_hex(hex_id), key_type: material[0], bytes: material[1..].into() }
    }

    fn verify_signature(&self, message: &str, signature: &[u8]) {
        let key = VerifyingKey::try_from(self.bytes.as_slice()).unwrap();
        key.verify_strict(message.as_bytes(), &Signature::from_slice(signature).unwrap()).unwrap();
    }

    /// Verifies this key's line in `note`, and returns the signed message.
    fn verify_note(&self, note: &str) -> String {
        let (text, signature_lines) = note.rsplit_once("\n\n").unwrap();
        let line_prefix = format!("— {} ", self.name);
        let mut candidates =
            signature_lines.lines().filter_map(|line| line.strip_prefix(&line_prefix)).map(decode_base64);
        let line = candidates.find(|bytes| bytes.starts_with(&self.key_id)).unwrap();
        let (message, signature) = if self.key_type == COSIGNATURE_KEY_TYPE {
            let (timestamp, signature) = line[4..].split_first_chunk().unwrap();
            (format!("cosignature/v1\ntime {}\n{text}\n", u64::from_be_bytes(*timestamp)), signature)
        } else {
            (format!("{text}\n"), &line[4..])
        };
        self.verify_signature(&message, signature);
        message
    }
}

fn compute_root(leaf_hash: &[u8], index: u64, tree_size: u64, path: &[Vec<u8>]) -> Vec<u8> {
    let Some((sibling, lower_path)) = path.split_last() else {
        assert_eq!(tree_size, 1, "the path is too short");
        return leaf_hash.into();
    };
    assert!(tree_size > 1, "the path is too long");
    let left_size = tree_size.next_power_of_two() / 2;
    if index < left_size {
        hash_children(&compute_root(leaf_hash, index, left_size, lower_path), sibling)
    } else {
        hash_children(sibling, &compute_root(leaf_hash, index - left_size, tree_size - left_size, lower_path))
    }
}

/// Returns the names and values of the fields in the example's extra data.
fn parse_extra_fields() -> Vec<(&'static str, &'static str)> {
    let mut unparsed = get_example("extra").strip_prefix("counterfoil/proof/v1\n").unwrap();
    let mut fields = Vec::new();
    while let Some((line, rest)) = unparsed.split_once('\n') {
        let (name, length) = line.split_once(' ').unwrap();
        let (value, rest) = rest.split_at(length.parse().unwrap());
        fields.push((name, value));
        unparsed = rest.strip_prefix('\n').unwrap();
    }
    assert_eq!(unparsed, "");
    fields
}

fn parse_log_key() -> PublicKey {
    PublicKey::parse(extract_between(EXAMPLE_POLICY, "\nlog ", "\n"))
}

#[test]
fn page_shows_the_shipped_policy_and_proof() {
    assert_eq!(get_example("policy"), EXAMPLE_POLICY);
    assert_eq!(get_example("checkpoint"), EXAMPLE_PROOF.split_once("\n\n").unwrap().1);
    let encoded_extra = extract_between(EXAMPLE_PROOF, "c2sp.org/tlog-proof@v1\nextra ", "\n");
    assert_eq!(get_example("extra").as_bytes(), decode_base64(encoded_extra));
    assert_eq!(get_example("fingerprint").trim(), encode_hex(compute_sha256(&[EXAMPLE_POLICY.as_bytes()])));
}

#[test]
fn body_hashes_through_the_leaf_and_the_path_to_the_signed_root() {
    let [("leaf", leaf), ("salt", salt), .., ("body", body)] = parse_extra_fields()[..] else {
        panic!("the extra data must have a leaf, a salt and a body")
    };
    assert_eq!([leaf, salt, body], ["leaf", "salt", "body"].map(|label| get_example_value("leaf", label)));
    assert_eq!(get_example_value("id", "canonical"), body);
    assert_eq!(get_example_value("id", "id"), encode_hex(compute_sha256(&[body.as_bytes()])));

    let commitment = encode_hex(compute_sha256(&[&decode_hex(salt), body.as_bytes()]));
    assert_eq!(get_example_value("leaf", "commitment"), commitment);
    let time = extract_json_string(leaf, "time");
    assert_eq!(leaf, format!(r#"{{"v":1,"kind":"receipt","time":"{time}","writer":"admin","sha256":"{commitment}"}}"#));
    let leaf_hash = compute_sha256(&[&[0], leaf.as_bytes()]);
    assert_eq!(decode_base64(&get_example_value("leaf", "leaf hash")), leaf_hash);

    assert_eq!(get_path_hash("node 1"), hash_children(&get_path_hash("sibling 1"), &leaf_hash));
    assert_eq!(get_path_hash("node 2"), hash_children(&get_path_hash("sibling 2"), &get_path_hash("node 1")));
    let (index, path_lines) = extract_between(EXAMPLE_PROOF, "\nindex ", "\n\n").split_once('\n').unwrap();
    let path = Vec::from_iter(path_lines.lines().map(decode_base64));
    let checkpoint_text = parse_log_key().verify_note(get_example("checkpoint"));
    let [_, tree_size, signed_root] = Vec::from_iter(checkpoint_text.lines())[..] else {
        panic!("the checkpoint must have three lines")
    };
    let root = compute_root(&leaf_hash, index.parse().unwrap(), tree_size.parse().unwrap(), &path);
    assert_eq!(root, decode_base64(signed_root));
    assert_eq!(root, get_path_hash("node 2"));
}

#[test]
fn records_lead_from_the_policy_owner_to_the_feed_key() {
    let [_, _, ("record", owner_record), ("record", admission), ("record", opening), _] = parse_extra_fields()[..]
    else {
        panic!("the extra data must have three records")
    };
    let owner_vkey = extract_between(EXAMPLE_POLICY, "# owner ", "\n");
    let owner_key = PublicKey::parse(owner_vkey);
    let pinned_id = extract_between(EXAMPLE_POLICY, "# owner-record ", "\n");
    assert_eq!(encode_hex(compute_sha256(&[owner_key.verify_note(owner_record).as_bytes()])), pinned_id);
    assert_eq!(extract_between(owner_record, r#""previous":[],"owners":[""#, "\"]"), owner_vkey);
    assert_eq!(extract_json_string(&owner_key.verify_note(admission), "under"), pinned_id);
    assert_eq!(extract_json_string(admission, "replica"), extract_json_string(opening, "replica"));

    let replica_key = PublicKey::parse(extract_json_string(opening, "replica"));
    let feed_key = PublicKey::parse(extract_json_string(opening, "feed"));
    assert_eq!(replica_key.verify_note(opening), feed_key.verify_note(opening));
    let key_hash = compute_sha256(&[b"counterfoil/origin/v1\n", &replica_key.bytes, &feed_key.bytes]);
    let origin = format!("counterfoil/{}/{}", replica_key.name, &encode_hex(key_hash)[..32]);
    assert_eq!(feed_key.name, origin);
    assert_eq!(feed_key.verify_note(get_example("checkpoint")).lines().next(), Some(origin.as_str()));

    let get_origin_value = |label| get_example_value("origin", label);
    assert_eq!(get_origin_value("replica key"), encode_hex(&replica_key.bytes));
    assert_eq!(get_origin_value("feed key"), encode_hex(&feed_key.bytes));
    assert_eq!(get_origin_value("key id"), encode_hex(&feed_key.key_id));
    assert_eq!(get_origin_value("origin hash"), encode_hex(compute_sha256(&[origin.as_bytes()])));
    assert_eq!(get_origin_value("origin"), origin);
}

#[test]
fn witness_cosigned_the_text_shown() {
    let witness_key = PublicKey::parse(extract_between(EXAMPLE_POLICY, "\nwitness replica-1 ", "\n"));
    assert_eq!(witness_key.verify_note(get_example("checkpoint")), get_example("cosigned"));
}

#[test]
fn superroot_is_the_hash_of_the_checkpoint_lines() {
    let checkpoint_text = parse_log_key().verify_note(get_example("checkpoint"));
    let superroot = compute_sha256(&[b"counterfoil/superroot/v1\n", checkpoint_text.as_bytes()]);
    assert_eq!(get_example("superroot").trim(), encode_hex(superroot));
}

#[test]
fn fork_shows_two_roots_at_one_size() {
    let json = get_example("fork").replace("\": ", "\":");
    let key = PublicKey::parse(extract_between(get_example("fork-policy"), "log ", "\n"));
    let [shorter, longer] =
        ["shorter", "longer"].map(|field| key.verify_note(&extract_json_string(&json, field).replace("\\n", "\n")));
    let other_root = decode_hex(extract_json_string(&json, "other_root"));
    let sibling = decode_hex(extract_between(&json, "\"proof\":[\n    \"", "\""));
    let build_text = |size, root: &[u8]| format!("{}\n{size}\n{}\n", key.name, BASE64_STANDARD.encode(root));
    assert_eq!(longer, build_text(2, &hash_children(&other_root, &sibling)));
    assert!(shorter.starts_with(&format!("{}\n1\n", key.name)));
    assert_ne!(shorter, build_text(1, &other_root));
}

#[test]
fn chunk_is_laid_out_and_signed_as_described() {
    const FRAME_HEADER_LENGTH: usize = 15;
    let get_part = |label: &str| decode_hex(&get_example_value("chunk", label));
    let encode_string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let feed_key = parse_log_key();
    assert_eq!(get_part("format"), encode_string("counterfoil/chunk/v1"));
    assert_eq!(get_part("origin"), encode_string(&feed_key.name));
    let base_root = hash_children(&get_path_hash("sibling 2"), &get_path_hash("sibling 1"));
    assert_eq!(get_part("base"), [vec![3], base_root].concat());
    let end_head = get_part("end");
    let checkpoint_text = format!("{}\n{}\n{}\n", feed_key.name, end_head[0], BASE64_STANDARD.encode(&end_head[1..]));
    feed_key.verify_signature(&checkpoint_text, &get_part("signature"));

    let payload = ["block", "salts", "items"].map(get_part).concat();
    let header_fields = [&[2][..], &(payload.len() as u32).to_le_bytes(), &compute_crc32(&payload)].concat();
    assert_eq!(get_part("frame"), [&[0xcf, 0x01][..], &header_fields, &compute_crc32(&header_fields)].concat());
    let frame_length = FRAME_HEADER_LENGTH + payload.len();
    assert_eq!(get_part("frames"), [frame_length as u8 | 0x80, (frame_length >> 7) as u8]);
    assert_eq!(get_part("block")[..12], [&3u64.to_le_bytes()[..], &2u32.to_le_bytes()].concat());
    assert_eq!(get_part("salts").len(), 32);
    assert_eq!(encode_hex(&get_part("salts")[..16]), get_example_value("leaf", "salt"));
    assert_eq!(get_part("excuses"), [0]);
}
