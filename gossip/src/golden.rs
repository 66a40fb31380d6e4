//! Golden tests for peer messages. Released versions send the bytes in `tests/golden`, so a failure here is a
//! compatibility break: fix the code, not the file.

use std::{fs, path::Path};

use counterfoil_log::{Chunk, CosignedHead, SignedHead};
use counterfoil_verify::{
    Hash, Head, SigningKey,
    leaf::Time,
    record::{Change, Record},
    shard::Ballot,
};

use crate::{Message, message::FeedSummary};

pub(crate) const TIME: Time = Time(1_800_000_000_123);

/// Asserts that `actual` equals the content of `tests/golden/{file_name}`, and returns that content.
#[track_caller]
pub(crate) fn assert_golden(file_name: &str, actual: &str) -> String {
    let expected = read_golden(file_name);
    assert!(actual == expected, "tests/golden/{file_name} differs from the encoded value {actual:?}");
    expected
}

fn read_golden(file_name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

pub(crate) fn build_signing_key(name: &str, seed: u8) -> SigningKey {
    SigningKey::from_seed(name, &[seed; 32]).unwrap()
}

fn build_record(byte: u8) -> Record {
    let change = Change::Activate { epoch: Hash([byte; 32]), ballot: Ballot { round: 1, boot_id: 2 } };
    Record::new(TIME, change).signed_with(&build_signing_key("owner", 1))
}

/// The size is above 127, so that it takes more than one byte as a varint.
fn build_head(byte: u8) -> Head {
    Head { size: 1000 + u64::from(byte), root: Hash([byte; 32]) }
}

fn sign_head(byte: u8) -> SignedHead {
    SignedHead::sign(&build_signing_key("origin", 2), build_head(byte))
}

fn cosign_head(byte: u8) -> CosignedHead {
    let cosignature =
        build_signing_key("witness", 3).cosign(&build_head(byte).to_checkpoint_text("origin"), TIME.as_seconds());
    CosignedHead { signed_head: sign_head(byte), cosignatures: vec![cosignature] }
}

#[test]
fn message_variants_match_golden() {
    let summary = FeedSummary { origin: "origin".into(), head: build_head(7), cosignature_hash: 0x0102_0304_0506_0708 };
    let chunk = Chunk {
        origin: "origin".into(),
        base: build_head(12),
        signed_head: sign_head(13),
        frames: b"frames".as_slice().into(),
        tombstone_records: vec![build_record(14)],
    };
    let messages = [
        Message::Hello { credentials: vec![build_record(1)], boot_id: Hash([2; 32]) },
        Message::Join(build_record(3)),
        Message::JoinAccepted(vec![build_record(4)]),
        Message::Rejected { reason: "retired key".into(), records: vec![build_record(5)] },
        Message::Digest(Hash([6; 32])),
        Message::Summary { feeds: vec![summary], is_reply_requested: true },
        Message::AdvertiseHead { origin: "origin".into(), head: build_head(8) },
        Message::FetchRequest {
            origin: "origin".into(),
            target_head: build_head(9),
            known_heads: vec![build_head(10), build_head(11)],
            is_repair: true,
        },
        Message::Entries {
            chunk: Box::new(chunk),
            tip: build_head(15),
            cosigned_checkpoints: vec![cosign_head(16)],
            is_repair: false,
        },
        Message::NotFound { origin: "origin".into(), is_repair: true },
        Message::Cosignatures { origin: "origin".into(), checkpoints: vec![cosign_head(17)] },
        Message::Shard(b"payload".as_slice().into()),
    ];
    let encoded = String::from_iter(messages.iter().map(|message| const_hex::encode(message.encode()) + "\n"));
    let golden = assert_golden("messages.hex", &encoded);
    for (line, message) in golden.lines().zip(messages) {
        assert_eq!(Message::decode(&const_hex::decode(line).unwrap()), Some(message));
    }
}
