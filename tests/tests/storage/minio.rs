//! Tests against a MinIO server on loopback. Each is marked `#[ignore]`, and fails if MinIO is not installed.

mod claims;
mod corruption;
mod erasure;
mod moved_segments;
mod outages;
mod recovery;
mod sites;
