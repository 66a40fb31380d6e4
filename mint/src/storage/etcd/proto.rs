//! The messages of etcd's v3 gRPC API that a shard needs. They are declared here so that the build needs no protoc.

use bytes::Bytes;
use prost::{Message, Oneof};

/// Values of etcd's `Compare.CompareTarget` enum.
const TARGET_VERSION: i32 = 0;
const TARGET_VALUE: i32 = 3;

/// The header of a response.
#[derive(Clone, PartialEq, Message)]
pub struct ResponseHeader {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

/// A key and its value. It also serves as a `RangeRequest`, whose key has the same tag.
#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

/// The result of reading a key.
#[derive(Clone, PartialEq, Message)]
pub struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    pub key_values: Vec<KeyValue>,
}

/// A write of one key.
#[derive(Clone, PartialEq, Message)]
pub struct PutRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
    /// The lease with which the key expires, or zero for none.
    #[prost(int64, tag = "3")]
    pub lease_id: i64,
}

/// A transaction's condition. It tests for equality, which is the default of the omitted field with tag 1.
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes = "bytes", tag = "3")]
    key: Bytes,
    #[prost(oneof = "CompareTarget", tags = "4, 7")]
    expected: Option<CompareTarget>,
}

/// The version or the value that a [`Compare`] expects.
#[derive(Clone, PartialEq, Oneof)]
pub enum CompareTarget {
    #[prost(int64, tag = "4")]
    Version(i64),
    #[prost(bytes = "bytes", tag = "7")]
    Value(Bytes),
}

impl Compare {
    /// Returns the condition that `key` has `value`, or that it is absent if `value` is `None`.
    pub fn value_equals(key: Bytes, value: Option<Bytes>) -> Self {
        let (target, expected) = match value {
            Some(value) => (TARGET_VALUE, CompareTarget::Value(value)),
            None => (TARGET_VERSION, CompareTarget::Version(0)),
        };
        Self { target, key, expected: Some(expected) }
    }
}

/// One operation of a transaction. Exactly one of the fields is set.
#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(message, optional, tag = "1")]
    get: Option<KeyValue>,
    #[prost(message, optional, tag = "2")]
    put: Option<PutRequest>,
}

impl Operation {
    /// Returns an operation that reads `key`.
    pub fn get(key: Bytes) -> Self {
        Self { get: Some(KeyValue { key, value: Bytes::new() }), put: None }
    }

    /// Returns an operation that writes `key`, which then expires with the lease `lease_id` if there is one.
    pub fn put(key: Bytes, value: Bytes, lease_id: Option<i64>) -> Self {
        Self { get: None, put: Some(PutRequest { key, value, lease_id: lease_id.unwrap_or_default() }) }
    }
}

/// Runs `on_success` atomically if all `conditions` hold, and `on_failure` otherwise.
#[derive(Clone, PartialEq, Message)]
pub struct Transaction {
    #[prost(message, repeated, tag = "1")]
    pub conditions: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub on_success: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    pub on_failure: Vec<Operation>,
}

/// The result of one [`Operation`].
#[derive(Clone, PartialEq, Message)]
pub struct OperationResult {
    #[prost(message, optional, tag = "1")]
    range: Option<RangeResponse>,
}

/// The result of a [`Transaction`].
#[derive(Clone, PartialEq, Message)]
pub struct TransactionResponse {
    #[prost(message, optional, tag = "1")]
    pub header: Option<ResponseHeader>,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    results: Vec<OperationResult>,
}

impl TransactionResponse {
    /// Returns the value that the operation at `operation_index` read.
    pub fn get_value(&self, operation_index: usize) -> Option<Bytes> {
        Some(self.results.get(operation_index)?.range.as_ref()?.key_values.first()?.value.clone())
    }
}

/// A request with one integer: the TTL in seconds of a lease to grant, the id of a lease to renew or revoke, or the
/// revision to compact to.
#[derive(Clone, PartialEq, Message)]
pub struct Int64Request {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

/// The result of granting or renewing a lease.
#[derive(Clone, PartialEq, Message)]
pub struct LeaseResponse {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(int64, tag = "3")]
    pub ttl_seconds: i64,
}

/// A login. It has no `Debug`, because it holds a password.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct AuthenticateRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

/// The result of a login. It has no `Debug`, because it holds an auth token.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct AuthenticateResponse {
    #[prost(string, tag = "2")]
    pub token: String,
}
