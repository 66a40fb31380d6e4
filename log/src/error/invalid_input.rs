//! Input from a caller, a peer or a bucket that is malformed or fails verification.

use std::{path::PathBuf, sync::Arc};

use counterfoil_verify::json::JsonError;

/// Why input was rejected.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidInput {
    #[error("the chunk of {length} bytes cannot be decoded, or has a later format version")]
    UndecodableChunk { length: usize },
    #[error("entries {start}..{end} of {origin:?} are undecodable, too large, or not those that the head covers")]
    UndecodableEntries { origin: String, start: u64, end: u64 },
    #[error("no member has opened the feed {origin:?}")]
    UnknownFeed { origin: String },
    #[error("the entries of {origin} do not hash to the signed root of size {size}")]
    RootMismatch { origin: String, size: u64 },
    #[error("entry {index} of {origin} has no body, and no tombstone names it")]
    MissingTombstone { origin: String, index: u64 },
    #[error("the repair entries for {origin} belong to another feed, or exceed the size of a segment")]
    InvalidRepair { origin: String },
    #[error("the server did not send entry {index} of {origin}")]
    SkippedEntry { origin: String, index: u64 },
    #[error("{origin} has no entry {index} on this replica")]
    IndexOutOfRange { origin: String, index: u64 },
    #[error("{origin} has fewer than {size} entries on this replica")]
    SizeOutOfRange { origin: String, size: u64 },
    #[error("the tree of {origin} has no node {index} at level {level}")]
    NodeOutOfRange { origin: String, level: u32, index: u64 },
    #[error("cannot serialize the body of a {kind} entry: {cause}")]
    UnserializableBody {
        kind: String,
        #[source]
        cause: Arc<serde_json::Error>,
    },
    #[error("the body of a {kind} entry is invalid: {cause}")]
    InvalidBody {
        kind: String,
        #[source]
        cause: Arc<JsonError>,
    },

    #[error("the value is not a set of heads; pass the `as_of` value of an earlier response")]
    MalformedHeads,
    #[error("the cursor has {position_count} positions for {head_count} heads")]
    CursorMismatch { position_count: usize, head_count: usize },
    #[error("a receipt has over {max_values} values or {max_bytes} bytes at that path; group by another path")]
    GroupKeyTooLarge { max_values: usize, max_bytes: usize },
    #[error("there are over {max_groups} groups; narrow the query, or widen the buckets")]
    TooManyGroups { max_groups: usize },

    #[error("the invite has the unknown format {format:?}; upgrade Counterfoil")]
    UnsupportedInvitation { format: String },
    #[error("the invite file holds no invite record")]
    MissingInvite,
    #[error("the response to the invite does not admit the replica {name}")]
    NotAdmitted { name: String },
    #[error("{path} holds no replica and no complete backup")]
    NotABackup { path: PathBuf },
    #[error("{path} is not empty; move it aside, or choose another directory")]
    DirectoryNotEmpty { path: PathBuf },

    /// The URL is not repeated, because it may contain a password.
    #[error(
        "a bucket is written s3://BUCKET/PREFIX; its server and keys go in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and \
         AWS_SECRET_ACCESS_KEY"
    )]
    MalformedBucketUrl,
    #[error("cannot use {path} as a bucket directory: {cause}")]
    InvalidBucketDirectory {
        path: PathBuf,
        #[source]
        cause: Arc<object_store::path::Error>,
    },
    #[error("cannot use {url}: {cause}; check the AWS_… variables")]
    InvalidBucketSettings {
        url: String,
        #[source]
        cause: Arc<object_store::Error>,
    },
    #[error("{variable} has a space, a line ending or another stray character in it")]
    MalformedVariable { variable: &'static str },
    #[error("AWS_ENDPOINT_URL is http, so receipts would travel unencrypted; use https, or set AWS_ALLOW_HTTP=true")]
    UnencryptedEndpoint,
    #[error("AWS_ENDPOINT_URL must look like https://HOST:PORT, with no name or password in it")]
    MalformedEndpoint,
    #[error("segments can move only to a bucket, which is written s3://BUCKET/PREFIX, and not to {url}")]
    NotAnS3Bucket { url: String },
    #[error("segments of {path} are in a bucket, but bucket.json is missing; start with --bucket URL --recover")]
    MissingBucketBinding { path: PathBuf },
    #[error("no record opens the feed of the object {key}")]
    MissingFeedOpening { key: String },
    #[error("the entries of {origin} before entry {index} are missing")]
    MissingEarlierEntries { origin: String, index: u64 },
}
