//! Fixtures for replicas with buckets. The `storage_sizing` benchmark includes this module too.

mod content;
mod embedded_replica;
mod fault_proxy;
mod fixture;
mod minio_server;

pub use content::{
    BLOCK_FRAME_PREFIX, FRAME_HEADER_BYTES, SECRET, SECRET_NUMBER, build_receipt, contains_bytes, contains_secret,
    decode_bodies, find_secret_object, has_secret_object, list_files, read_all_objects, read_payload_length,
};
pub use embedded_replica::{
    EmbeddedReplica, UNLIMITED_CACHE_BYTES, expect_bucket_failure, expect_refusal, to_duplicate,
};
pub use fault_proxy::{FaultMode, SESSION_TOKEN_HEADER};
pub use fixture::{IMMEDIATE_MOVE_FLAGS, StorageFixture, count_receipts, get_alarms, wait_for_alarm, wait_until_moved};
