//! Test vectors that other projects publish. They are read from `COUNTERFOIL_VECTORS`, or from `../shared/vectors`
//! next to the workspace. Run these tests with `--include-ignored`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use counterfoil_verify::{
    Error, Hash, Head, Policy, Proof, Result, SignedCheckpoint, VerifierKey,
    error::Unsupported,
    merkle, receipt,
    tile::{self, Tile, TiledLog},
};
use serde_json::Value;

use crate::{assert_fails, fixture::derive_key};

/// The size of the last checkpoint in Tessera's test log.
const TESSERA_LOG_SIZE: u64 = 15;

fn get_vectors_directory(name: &str) -> PathBuf {
    let default_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/vectors");
    let directory = env::var_os("COUNTERFOIL_VECTORS").map_or(default_root, PathBuf::from).join(name);
    assert!(directory.is_dir(), "{} is missing; set COUNTERFOIL_VECTORS to the test vectors", directory.display());
    directory
}

fn read_text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.as_ref().display()))
}

fn list_files_recursively(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { list_files_recursively(&path) } else { vec![path] }).collect()
}

/// Asserts that `verify_case` returns `None` for exactly the Merkle cases that expect an error.
fn check_merkle_cases(subdirectory: &str, verify_case: impl Fn(&Value) -> Option<()>) {
    let files = list_files_recursively(&get_vectors_directory("merkle").join(subdirectory));
    assert!(files.len() >= 90, "{subdirectory} has only {} cases", files.len());
    for file in files {
        let case: Value = serde_json::from_str(&read_text(&file)).unwrap();
        assert_eq!(case["wantErr"], verify_case(&case).is_none(), "{}", file.display());
    }
}

fn parse_hash(value: &Value) -> Option<Hash> {
    Hash::from_base64(value.as_str()?)
}

fn parse_proof(case: &Value) -> Option<Vec<Hash>> {
    case["proof"].as_array().into_iter().flatten().map(parse_hash).collect()
}

#[test]
#[ignore = "needs the public test vectors"]
fn merkle_inclusion_cases_agree() {
    check_merkle_cases("inclusion", |case| {
        let head = Head { size: case["treeSize"].as_u64().unwrap(), root: parse_hash(&case["root"])? };
        let index = case["leafIdx"].as_u64().unwrap();
        merkle::verify_inclusion(parse_hash(&case["leafHash"])?, index, &head, &parse_proof(case)?).ok()
    });
}

#[test]
#[ignore = "needs the public test vectors"]
fn merkle_consistency_cases_agree() {
    check_merkle_cases("consistency", |case| {
        // Some roots are short placeholders. Hashing them preserves which ones are equal.
        let parse_root =
            |field: &str| parse_hash(&case[field]).unwrap_or_else(|| Hash::digest(case[field].to_string()));
        let old = Head { size: case["size1"].as_u64().unwrap(), root: parse_root("root1") };
        let new = Head { size: case["size2"].as_u64().unwrap(), root: parse_root("root2") };
        merkle::verify_consistency(&old, &new, &parse_proof(case)?).ok()
    });
}

struct TesseraLog {
    directory: PathBuf,
    policy: Policy,
}

impl TesseraLog {
    fn open() -> Self {
        let directory = get_vectors_directory("tessera-log");
        let policy = format!("log {}\nquorum none\n", read_text(directory.join("log.vkey")).trim()).parse().unwrap();
        Self { directory: directory.join("log"), policy }
    }

    fn read_checkpoint(&self, tree_size: u64) -> SignedCheckpoint {
        read_text(self.directory.join(format!("checkpoint.{tree_size}"))).parse().unwrap()
    }

    fn open_tiles(&self, tree_size: u64) -> TiledLog<impl FnMut(Tile) -> Result<Vec<u8>>> {
        let fetch_tile = |tile: Tile| Ok(fs::read(self.directory.join(tile.to_string())).unwrap());
        TiledLog::open(self.read_checkpoint(tree_size).head(), fetch_tile).unwrap()
    }
}

#[test]
#[ignore = "needs the public test vectors"]
fn tessera_checkpoints_verify_and_match_their_tiles() {
    let log = TesseraLog::open();
    for tree_size in 0..=TESSERA_LOG_SIZE {
        let verified = log.policy.verify_checkpoint(&log.read_checkpoint(tree_size)).unwrap();
        assert_eq!(verified.checkpoint.head.size, tree_size);
    }
    for tree_size in 1..=TESSERA_LOG_SIZE {
        assert_eq!(log.open_tiles(tree_size).verify_bundle(0), Ok(tree_size));
    }
    assert_eq!(log.read_checkpoint(0).head(), Head::empty());
    assert_eq!(log.read_checkpoint(TESSERA_LOG_SIZE).to_string(), read_text(log.directory.join("checkpoint")));
}

#[test]
#[ignore = "needs the public test vectors"]
fn tessera_tiles_prove_every_entry_and_every_pair_of_sizes() {
    let log = TesseraLog::open();
    let entry_tile = Tile { level: None, index: 0, width: TESSERA_LOG_SIZE };
    let bundle = fs::read(log.directory.join(entry_tile.to_string())).unwrap();
    let entries = tile::parse_entries(entry_tile, &bundle).unwrap();
    for tree_size in 1..=TESSERA_LOG_SIZE {
        let mut tiles = log.open_tiles(tree_size);
        let checkpoint = log.read_checkpoint(tree_size);
        for index in 0..tree_size {
            let path = merkle::prove_inclusion(&mut tiles, index, tree_size).unwrap();
            let proof = Proof { extra: None, index, path, checkpoint: checkpoint.clone() };
            log.policy.verify_entry(&proof, entries[index as usize]).unwrap();
            assert_fails!(log.policy.verify_entry(&proof, b"never logged"), Error::NotIncluded(_));
        }
        for old_size in 0..=tree_size {
            let proof = merkle::prove_consistency(&mut tiles, old_size, tree_size).unwrap();
            merkle::verify_extension(&log.read_checkpoint(old_size).head(), &checkpoint.head(), &proof).unwrap();
        }
    }
}

/// Returns a checkpoint of the production log `name`, and the published keys that signed it.
fn read_production_checkpoint(name: &str) -> (SignedCheckpoint, Vec<VerifierKey>) {
    let directory = get_vectors_directory("checkpoints");
    let checkpoint = read_text(directory.join(format!("{name}.checkpoint"))).parse().unwrap();
    let keys = read_text(directory.join(format!("{name}.vkeys"))).lines().map(|vkey| vkey.parse().unwrap()).collect();
    (checkpoint, keys)
}

#[test]
#[ignore = "needs the public test vectors"]
fn production_signatures_verify_if_ed25519_and_are_unsupported_otherwise() {
    let mut verified_count = 0;
    let mut unsupported_count = 0;
    let files = list_files_recursively(&get_vectors_directory("checkpoints"));
    for file in files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "checkpoint")) {
        let (checkpoint, keys) = read_production_checkpoint(file.file_stem().unwrap().to_str().unwrap());
        assert_eq!(checkpoint.to_string(), read_text(file));
        let mut altered_note = checkpoint.note().clone();
        altered_note.text = altered_note.text.replacen('\n', "\n1", 1);
        for key in keys {
            if key.is_signature_key() || key.is_cosignature_key() {
                assert_eq!(checkpoint.note().verify(&key), Ok(()), "{}", file.display());
                assert_fails!(altered_note.verify(&key), Error::BadSignature(_));
                verified_count += 1;
            } else {
                assert_fails!(checkpoint.note().verify(&key), Error::Unsupported(_));
                unsupported_count += 1;
            }
        }
    }
    assert_eq!(verified_count, 23);
    assert_eq!(unsupported_count, 4);
}

#[test]
#[ignore = "needs the public test vectors"]
fn production_quorums_ignore_signatures_of_unknown_keys() {
    for log_name in ["arche-staging", "sigsum-barreleye"] {
        let (checkpoint, keys) = read_production_checkpoint(log_name);
        let (log_key, witness_keys) = keys.split_first().unwrap();
        let names: Vec<_> = (0..witness_keys.len()).map(|index| format!("w{index}")).collect();
        let witness_lines: String =
            names.iter().zip(witness_keys).map(|(name, key)| format!("witness {name} {key}\n")).collect();
        let policy_text = format!("log {log_key}\n{witness_lines}group every all {}\nquorum every\n", names.join(" "));
        let verified = policy_text.parse::<Policy>().unwrap().verify_checkpoint(&checkpoint).unwrap();
        assert_eq!(verified.cosigners.len(), names.len());
        assert!(verified.cosigners.iter().all(|cosigner| cosigner.time.is_some()));
    }
}

#[test]
#[ignore = "needs the public test vectors"]
fn log_of_another_signature_type_is_unsupported_rather_than_invalid() {
    let (checkpoint, keys) = read_production_checkpoint("sunlight-rome");
    let policy: Policy = format!("log {}\nquorum none\n", keys[0]).parse().unwrap();
    assert_fails!(policy.verify_checkpoint(&checkpoint), Error::Unsupported(Unsupported::SignatureType { .. }));
}

#[test]
#[ignore = "needs the public test vectors"]
fn witness_of_another_signature_type_matters_only_if_the_quorum_needs_it() {
    let (checkpoint, keys) = read_production_checkpoint("mldsa-cosigned");
    let [ml_dsa_key, ed25519_key] = &keys[..] else { panic!("expected two keys, got {keys:?}") };
    // The log's own key is not published, so a test key signs next to the real cosignatures.
    let log_key = derive_key(checkpoint.origin());
    let checkpoint: SignedCheckpoint =
        format!("{checkpoint}{}\n", log_key.sign(&checkpoint.note().text)).parse().unwrap();
    let key_lines = format!("log {}\nwitness ml-dsa {ml_dsa_key}\nwitness ed25519 {ed25519_key}\n", log_key.verifier());
    let verify_quorum =
        |quorum_lines| format!("{key_lines}{quorum_lines}\n").parse::<Policy>().unwrap().verify_checkpoint(&checkpoint);
    assert_eq!(verify_quorum("group g any ml-dsa ed25519\nquorum g").unwrap().cosigners.len(), 1);
    assert_fails!(verify_quorum("group g all ml-dsa ed25519\nquorum g"), Error::Unsupported(_));
    assert_fails!(verify_quorum("quorum ml-dsa"), Error::Unsupported(_));
}

#[test]
#[ignore = "needs the public test vectors"]
fn published_policy_needs_four_of_its_seven_witnesses() {
    let policy: Policy = read_text(get_vectors_directory("policy").join("markovian.policy")).parse().unwrap();
    assert_eq!(policy.logs().len(), 1);
    assert_eq!(policy.witnesses().len(), 7);
    assert_eq!(policy.min_cosigner_count(), 4);
    let find_index = |key: &VerifierKey| policy.witnesses().iter().position(|witness| witness.key == *key).unwrap();
    for witness_mask in 0..128u32 {
        assert_eq!(
            policy.is_quorum_met(|key| witness_mask >> find_index(key) & 1 == 1),
            witness_mask.count_ones() >= 4
        );
    }
}

#[test]
#[ignore = "needs the public test vectors"]
fn rfc_8785_vectors_agree_except_for_the_number_that_would_be_rounded() {
    let directory = get_vectors_directory("jcs");
    let input_files = list_files_recursively(&directory.join("input"));
    assert_eq!(input_files.len(), 6);
    for input_file in input_files {
        let mut expected = read_text(directory.join("output").join(input_file.file_name().unwrap()));
        if input_file.ends_with("values.json") {
            expected = expected.replace("[333333333.3333333,", "[333333333.33333329,");
        }
        let canonical = receipt::canonicalize_json(read_text(&input_file).as_bytes()).unwrap();
        assert_eq!(String::from_utf8(canonical).unwrap(), expected);
    }
}
