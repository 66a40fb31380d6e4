//! Golden tests for the files that only a forked, corrupt or interrupted feed has.

use super::{CORRUPT_SUFFIX, FeedDescriptor};
use crate::{
    disk::Dir,
    golden::{assert_golden, build_signing_key},
};

#[test]
fn branch_metadata_matches_golden() {
    let directory = tempfile::tempdir().unwrap();
    let root = Dir::local(directory.path());
    let metadata =
        FeedDescriptor { key: build_signing_key("origin", 1).verifier().clone(), branch_point: Some((2, 300)) };
    metadata.save(&root).unwrap();
    assert_golden("branch-metadata.hex", &const_hex::encode(root.read("feed").unwrap().unwrap()));
    let decoded = FeedDescriptor::load(&root).unwrap().unwrap();
    assert_eq!(decoded.key, metadata.key);
    assert_eq!(decoded.branch_point, metadata.branch_point);
}

#[test]
fn recovery_file_suffixes_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    Dir::local(directory.path()).stage_file("file", |file| file.write(0, b"content")).unwrap();
    assert!(directory.path().join("file.unfinished").exists());
    assert_eq!(CORRUPT_SUFFIX, ".damaged");
}
