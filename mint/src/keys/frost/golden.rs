//! A FROST share file and its name, as release 0.1.0 writes them. The key exists only for this test.

use counterfoil_log::disk::Dir;
use counterfoil_verify::VerifierKey;

use super::{KeyFiles, KeyShare, to_identifier};
use crate::golden::get_data_path;

const PUBLIC_KEY: &str = "shard+8b1eb8c8+AYl+j9plJEbWxdX1Q/ZFZYOrrdP3NdHs6vMjZcsOSpnM";
const FILE_NAME: &str = "signer-395b5bcf336a6f041968c2055d1c5d56.key";

#[test]
fn frost_share_file_keeps_its_name_and_bytes() {
    let public_key: VerifierKey = PUBLIC_KEY.parse().unwrap();
    let share = KeyShare::load(&KeyFiles::new(Dir::local(get_data_path(""))), &public_key).unwrap();
    assert_eq!(*share.key_package.identifier(), to_identifier(1));

    let directory = tempfile::tempdir().unwrap();
    assert_eq!(share.save(&KeyFiles::new(Dir::local(directory.path()))).unwrap(), public_key);
    let saved = std::fs::read(directory.path().join(FILE_NAME)).unwrap();
    assert_eq!(saved, std::fs::read(get_data_path(FILE_NAME)).unwrap());
}
