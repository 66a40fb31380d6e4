//! Parsing and formatting the JSON-RPC messages that the proxy handles.

use std::collections::BTreeMap;

use counterfoil_verify::{Hash, json::JsonError, receipt::canonicalize_json};
use serde::Deserialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use crate::{
    protocol::{Reply, ToolCallReport},
    request::ToolAction,
};

const ENVELOPE_KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const TOOL_CALL_KEYS: [&str; 3] = ["name", "arguments", "_meta"];
const INVALID_REQUEST_CODE: i32 = -32600;

type JsonObject = BTreeMap<String, Box<RawValue>>;

/// Why a client's message is not forwarded.
#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error("the message is not valid JSON: {0}")]
    Json(#[from] JsonError),
    #[error("{subject} must be one JSON object")]
    NotAnObject { subject: &'static str },
    #[error("the key {key:?} could be mistaken for a reserved key")]
    AmbiguousKey { key: String },
    #[error("the method must be a string")]
    MethodNotAString,
    #[error("a tool call needs an id")]
    MissingId,
    #[error("a tool call needs a name, which must be a string")]
    MissingToolName,
    #[error("cannot encode the tool call's params: {0}")]
    Encode(#[source] serde_json::Error),
    #[error("a tool call with id {id} is already in progress")]
    DuplicateId { id: Box<RawValue> },
    #[error("{limit} tool calls are already in progress, which is the limit")]
    TooManyCalls { limit: usize },
    #[error("the server has stopped")]
    ServerStopped,
}

/// A message from the client, in canonical form.
pub struct ClientMessage {
    canonical_json: Vec<u8>,
    members: JsonObject,
}

/// What the proxy must do about a client's message.
pub enum MessageKind {
    /// The broker must authorize it.
    ToolCall(ToolAction),
    /// It is forwarded, and ends the wait for the tool call with this id.
    Cancellation { request_id: Box<RawValue> },
    /// It is forwarded.
    Other,
}

impl ClientMessage {
    /// Parses `line`, which must be one JSON object with no duplicate key.
    pub fn parse(line: &[u8]) -> Result<Self, MessageError> {
        let canonical_json = canonicalize_json(line)?;
        let members = parse_object(&canonical_json, "the message")?;
        Ok(Self { canonical_json, members })
    }

    /// The message's id, or `null` if it has none.
    pub fn id(&self) -> &RawValue {
        self.members.get("id").map_or(RawValue::NULL, |id| id)
    }

    /// Returns the line to send to the server.
    pub fn to_line(&self) -> Vec<u8> {
        [&self.canonical_json[..], b"\n"].concat()
    }

    /// Validates and classifies the message. A tool call is attributed to the server `server_name`.
    pub fn classify(&self, server_name: &str) -> Result<MessageKind, MessageError> {
        check_keys(&self.members, &ENVELOPE_KEYS)?;
        let Some(method) = self.members.get("method") else { return Ok(MessageKind::Other) };
        match parse_string(method).ok_or(MessageError::MethodNotAString)?.as_str() {
            "tools/call" => Ok(MessageKind::ToolCall(self.parse_tool_call(server_name)?)),
            "notifications/cancelled" => match self.parse_params()?.remove("requestId") {
                Some(request_id) => Ok(MessageKind::Cancellation { request_id }),
                None => Ok(MessageKind::Other),
            },
            _ => Ok(MessageKind::Other),
        }
    }

    fn parse_tool_call(&self, server_name: &str) -> Result<ToolAction, MessageError> {
        if self.id().get() == "null" {
            return Err(MessageError::MissingId);
        }
        let mut params = self.parse_params()?;
        check_keys(&params, &TOOL_CALL_KEYS)?;
        let name = params.remove("name").and_then(|name| parse_string(&name)).ok_or(MessageError::MissingToolName)?;
        params.remove("_meta");
        let params = to_raw_value(&params).map_err(MessageError::Encode)?;
        Ok(ToolAction { server: server_name.into(), name, params })
    }

    fn parse_params(&self) -> Result<JsonObject, MessageError> {
        match self.members.get("params") {
            Some(params) => parse_object(params.get().as_bytes(), "params"),
            None => Ok(JsonObject::new()),
        }
    }
}

/// A response from the server.
pub struct ServerResponse<'a> {
    /// The canonical JSON of the id of the client's request.
    pub id: String,
    result: Option<Box<RawValue>>,
    line: &'a [u8],
}

#[derive(Deserialize)]
struct ToolResult {
    #[serde(rename = "isError")]
    is_error: bool,
}

impl<'a> ServerResponse<'a> {
    /// Returns `None` unless `line` is a response.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut members: JsonObject = serde_json::from_slice(line).ok()?;
        // A message with a method is the server's own request, whose id is unrelated to the client's ids.
        if members.contains_key("method") {
            return None;
        }
        let id = canonicalize_json(members.get("id")?.get().as_bytes()).ok()?;
        Some(Self { id: String::from_utf8(id).ok()?, result: members.remove("result"), line })
    }

    /// Returns the report for the broker. A response is an error if it has no result, or its result sets `isError`.
    pub fn build_report(&self) -> ToolCallReport {
        let is_error = match &self.result {
            Some(result) => serde_json::from_str::<ToolResult>(result.get()).is_ok_and(|result| result.is_error),
            None => true,
        };
        ToolCallReport { is_error, response: Hash::digest(self.line.trim_ascii()) }
    }
}

/// Returns the line that tells the client that its message with this `id` was invalid.
pub fn format_error_response(id: &RawValue, error: &MessageError) -> Vec<u8> {
    format_response(id, "error", &json!({"code": INVALID_REQUEST_CODE, "message": format!("counterfoil: {error}")}))
}

/// Returns the line that tells the client that the broker did not dispatch its tool call with this `id`.
pub fn format_blocked_response(id: &RawValue, reply: &Reply) -> Vec<u8> {
    let text = format!("Counterfoil did not forward this call: {}", reply.format_summary());
    let result = json!({"resultType": "complete", "isError": true, "content": [{"type": "text", "text": text}]});
    format_response(id, "result", &result)
}

/// `id` is written as text, so that a large number is not rounded.
fn format_response(id: &RawValue, key: &str, value: &Value) -> Vec<u8> {
    format!("{{\"jsonrpc\":\"2.0\",\"id\":{id},\"{key}\":{value}}}\n").into()
}

fn parse_object(json: &[u8], subject: &'static str) -> Result<JsonObject, MessageError> {
    serde_json::from_slice(json).map_err(|_| MessageError::NotAnObject { subject })
}

fn parse_string(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok()
}

/// Rejects a key that a case-insensitive JSON parser could read as one of `reserved_keys`, such as `Name`. That
/// includes every non-ASCII key, since Unicode case folding maps some of those to ASCII.
fn check_keys(object: &JsonObject, reserved_keys: &[&str]) -> Result<(), MessageError> {
    for key in object.keys() {
        let differs_only_in_case = |reserved: &&str| key != reserved && key.eq_ignore_ascii_case(reserved);
        if !key.is_ascii() || reserved_keys.iter().any(differs_only_in_case) {
            return Err(MessageError::AmbiguousKey { key: key.clone() });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_line(line: &str) -> Result<MessageKind, MessageError> {
        ClientMessage::parse(line.as_bytes())?.classify("notes")
    }

    #[test]
    fn a_tool_call_is_recognized_through_escapes() {
        let line = r#"{"id": 1, "method": "tools\/c\u0061ll", "params": {"name": "add", "_meta": 1, "arguments": {}}}"#;
        let Ok(MessageKind::ToolCall(tool)) = classify_line(line) else { panic!("not a tool call") };
        assert_eq!(tool.name, "add");
        assert_eq!(tool.params.get(), r#"{"arguments":{}}"#);
    }

    #[test]
    fn ambiguous_messages_are_rejected() {
        use MessageError::*;
        assert!(matches!(classify_line(r#"{"method": "ping", "method": "tools/call"}"#), Err(Json(_))));
        assert!(matches!(classify_line(r#"[{"method": "tools/call"}]"#), Err(NotAnObject { .. })));
        assert!(matches!(classify_line(r#"{"method": "ping", "Method": "tools/call"}"#), Err(AmbiguousKey { .. })));
        assert!(matches!(classify_line(r#"{"method": ["tools/call"]}"#), Err(MethodNotAString)));
        assert!(matches!(classify_line(r#"{"method": "tools/call", "params": {"name": "a"}}"#), Err(MissingId)));
        let two_names = r#"{"id": 1, "method": "tools/call", "params": {"name": "a", "NAME": "b"}}"#;
        assert!(matches!(classify_line(two_names), Err(AmbiguousKey { .. })));
    }

    #[test]
    fn a_response_is_an_error_unless_it_has_a_successful_result() {
        let is_error = |line: &str| ServerResponse::parse(line.as_bytes()).map(|parsed| parsed.build_report().is_error);
        assert_eq!(is_error(r#"{"id": 1, "result": {}}"#), Some(false));
        assert_eq!(is_error(r#"{"id": 1, "result": {"isError": true}}"#), Some(true));
        assert_eq!(is_error(r#"{"id": 1, "error": {}}"#), Some(true));
        assert_eq!(is_error(r#"{"id": 1, "method": "roots/list"}"#), None);
    }
}
