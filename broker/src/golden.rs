//! What the broker logs, signs and exchanges with agents, checked against what release 0.1.0 encodes.
//!
//! Records stay in the log, tickets and shares stay with their holders, and agents are upgraded separately, so the
//! existing contents of the files in `testdata/` never change.

mod protocol;
mod records;

use std::path::Path;

use counterfoil_verify::Hash;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{
    params::Param,
    request::{Action, LeaseAction, Request, SqlAction, ToolAction},
    shares::{Share, ShareCollector, ShareProgress},
};

pub fn read_data(file_name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(file_name);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// Asserts that the file `testdata/{file_name}` holds exactly the texts in `actual`, each followed by a newline.
#[track_caller]
pub fn assert_lines(file_name: &str, actual: &[String]) {
    let actual = actual.join("\n") + "\n";
    assert!(read_data(file_name) == actual, "{file_name} differs; the code produces:\n{actual}");
}

/// Encodes `value` as JSON, and asserts that decoding and encoding again gives the same text.
fn round_trip_json<T: Serialize + DeserializeOwned>(value: T) -> String {
    let json = serde_json::to_string(&value).unwrap();
    let decoded: T = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&decoded).unwrap(), json);
    json
}

pub fn create_hash(byte: u8) -> Hash {
    Hash([byte; 32])
}

fn create_raw_json(json: &str) -> Box<RawValue> {
    RawValue::from_string(json.into()).unwrap()
}

fn create_sql() -> SqlAction {
    let params = vec![
        Param { type_name: Some("integer".into()), value: Some("7".into()) },
        Param { type_name: None, value: None },
    ];
    let statement = format!("UPDATE orders\nSET note = 'caf\u{e9} {}' \nWHERE id = $1 OR id = $2", "x".repeat(80));
    SqlAction { database: "shop".into(), scope: "orders".into(), statement, params }
}

fn create_lease() -> LeaseAction {
    LeaseAction { database: "shop".into(), scope: "orders".into(), seconds: 60 }
}

fn create_tool() -> ToolAction {
    ToolAction { server: "mail".into(), name: "send".into(), params: create_raw_json(r#"{"arguments":{"to":"bo"}}"#) }
}

/// A request with a fixed nonce.
fn create_request(action: Action) -> Request {
    let mut request = Request::new("agent-7", action, Some("reason text".into()));
    request.nonce = "00ff".into();
    request
}

#[test]
fn released_shares_keep_their_json_and_recover_the_password() {
    let mut collector = ShareCollector::default();
    let mut progress = None;
    for line in read_data("shares.jsonl").lines() {
        let share: Share = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&share).unwrap(), line);
        progress = Some(collector.add_share(share).unwrap());
    }
    let Some(ShareProgress::Recovered { password, .. }) = progress else { panic!("the password was not recovered") };
    assert_eq!(*password, "test password");
}
