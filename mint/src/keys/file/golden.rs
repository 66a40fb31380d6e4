//! Key files, their names and their key ids, as release 0.1.0 writes them.

use counterfoil_log::disk::Dir;
use counterfoil_verify::{SigningKey, text};

use super::KeyFiles;
use crate::{
    golden::{assert_lines, create_key},
    keys::{BackendKey, KeyUsage, format_key_id},
};

#[test]
fn key_files_keep_their_names_contents_and_ids() {
    let temporary = tempfile::tempdir().unwrap();
    let directory = Dir::local(temporary.path());
    let key = create_key("shard:main");
    let files = KeyFiles::new(directory.clone());
    files.import_key(&text::encode_base64(key.verifier().public_bytes()), &key.to_secret_text()).unwrap();

    let mut lines = directory.list().unwrap();
    let contents = std::fs::read(temporary.path().join(&lines[0])).unwrap();
    lines.push(contents.escape_ascii().to_string());
    for usage in [KeyUsage::Signature, KeyUsage::Mac] {
        let opened = files.open_key("main", usage, Some(&format_key_id(key.verifier()))).unwrap();
        lines.extend([opened.id().into(), text::encode_base64(opened.sign(b"message").unwrap())]);
    }
    assert_lines("key-file.txt", &lines);
}

#[test]
fn generated_key_files_name_their_shard() {
    let temporary = tempfile::tempdir().unwrap();
    let directory = Dir::local(temporary.path());
    KeyFiles::new(directory.clone()).open_key("main", KeyUsage::Signature, None).unwrap();
    let contents = std::fs::read_to_string(temporary.path().join(&directory.list().unwrap()[0])).unwrap();
    assert_eq!(SigningKey::from_secret_text(&contents).unwrap().verifier().name(), "shard:main");
}
