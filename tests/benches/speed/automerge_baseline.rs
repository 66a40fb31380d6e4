//! The baseline for catching up: Automerge syncs the same receipts in memory, with no disk or network.

use automerge::{
    AutoCommit, ObjId, ObjType, ROOT, ReadDoc,
    sync::{Message, State, SyncDoc},
    transaction::Transactable,
};
use counterfoil_tests::receipts::ReceiptGenerator;
use serde_json::Value;

use crate::measure::measure_rate;

const RECEIPTS_PER_COMMIT: u64 = 1000;

/// How a document stores a receipt.
#[derive(Clone, Copy)]
pub enum Encoding {
    /// Each JSON object is a map.
    Fields,
    /// The whole receipt is one byte string.
    OpaqueBytes,
}

/// A document, and the state of its sync with the other peer.
struct Peer {
    document: AutoCommit,
    sync_state: State,
}

/// Syncs a map from id to receipt into an empty document, and returns the receipts per second.
pub fn measure_sync_rate(receipt_count: u64, encoding: Encoding) -> f64 {
    let mut source = Peer { document: build_document(receipt_count, encoding), sync_state: State::new() };
    let mut destination = Peer { document: AutoCommit::new(), sync_state: State::new() };
    let rate = measure_rate(receipt_count, || {
        loop {
            let has_sent_request = send_sync_message(&mut destination, &mut source);
            let has_sent_response = send_sync_message(&mut source, &mut destination);
            if !has_sent_request && !has_sent_response {
                return;
            }
        }
    });
    assert_eq!(destination.document.length(ROOT) as u64, receipt_count);
    rate
}

/// Encodes, decodes and delivers one message. Returns false if `sender` has nothing to send.
fn send_sync_message(sender: &mut Peer, receiver: &mut Peer) -> bool {
    let Some(message) = sender.document.sync().generate_sync_message(&mut sender.sync_state) else { return false };
    let message = Message::decode(&message.encode()).expect("decode a sync message");
    receiver.document.sync().receive_sync_message(&mut receiver.sync_state, message).expect("apply a sync message");
    true
}

fn build_document(receipt_count: u64, encoding: Encoding) -> AutoCommit {
    let mut document = AutoCommit::new();
    for number in 0..receipt_count {
        let id = ReceiptGenerator::DEFAULT.compute_id(number).to_string();
        let body = ReceiptGenerator::DEFAULT.generate_lines(number..number + 1);
        match encoding {
            Encoding::Fields => {
                put_fields(&mut document, &ROOT, &id, &serde_json::from_slice(&body).expect("a receipt is JSON"));
            }
            Encoding::OpaqueBytes => document.put(ROOT, id, body).expect("store a receipt"),
        }
        if (number + 1).is_multiple_of(RECEIPTS_PER_COMMIT) {
            document.commit();
        }
    }
    document.commit();
    document
}

fn put_fields(document: &mut AutoCommit, parent: &ObjId, key: &str, value: &Value) {
    let Some(members) = value.as_object() else {
        let text = value.as_str().expect("a generated receipt holds only objects and strings");
        return document.put(parent, key, text).expect("store a field");
    };
    let map = document.put_object(parent, key, ObjType::Map).expect("create a map");
    for (member_key, member_value) in members {
        put_fields(document, &map, member_key, member_value);
    }
}
