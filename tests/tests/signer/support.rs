//! Helpers that the modules of this suite share.

use std::{fs, path::PathBuf};

use counterfoil_api::ErrorCode;
use counterfoil_client::MintOptions;
use counterfoil_tests::{
    process::{EXIT_REFUSED, ReplicaProcess},
    shard::{BlockingRequester, ShardFixture, UNLIMITED_REGISTER},
    wait_until,
};
use counterfoil_verify::{Hash, VerifierKey, text::decode_base64};
use serde_json::Value;

/// Adds `purpose_lines` to the register, allows the requester `client` to use `purposes`, and arms them.
pub fn arm_purposes(shard: &ShardFixture, purpose_lines: &str, purposes: &[&str]) {
    let allowed_purposes = format!("{:?}", [&["capability"], purposes].concat());
    let requester_table = shard.build_requester_table("client", &allowed_purposes, "1000/s");
    shard.set_register("main", &format!("{UNLIMITED_REGISTER}{purpose_lines}\n{requester_table}")).expect_success();
    for purpose in purposes {
        shard.run_as_owners(0, &["signer", "arm", purpose]).expect_success();
    }
}

/// Returns the id of the key that is pinned for `purpose`.
pub fn get_key_id(shard: &ShardFixture, replica_index: usize, purpose: &str) -> String {
    let signer = shard.run_as_requester(replica_index, &["signer", "show", "--json"]).assert_exit_code(0).parse_json();
    let status = signer["purposes"].as_array().unwrap().iter().find(|status| status["name"] == purpose).unwrap();
    status["key"].as_str().unwrap().into()
}

/// Asserts that `purpose` signs a random digest with the Ed25519 key `key_id`.
#[track_caller]
pub fn assert_signs_with_key(shard: &ShardFixture, replica_index: usize, purpose: &str, key_id: &str) {
    let digest = Hash(rand::random());
    let args = ["sign", purpose, "--digest", &digest.to_string()];
    let signature = decode_base64(shard.run_as_requester(replica_index, &args).expect_success().trim()).unwrap();
    let public_bytes = decode_base64(key_id.strip_prefix("ed25519:").unwrap()).unwrap();
    let key = VerifierKey::from_ed25519("key", &public_bytes.try_into().unwrap());
    key.verify_bytes(&digest.0, &signature).unwrap();
}

/// Asserts that the `sign` command with `args` is refused by `guard`, and returns the request's trace.
#[track_caller]
pub fn expect_sign_refusal(shard: &ShardFixture, replica_index: usize, args: &[&str], guard: &str) -> Value {
    let output = shard.run_as_requester(replica_index, &[args, &["--json"]].concat()).assert_exit_code(EXIT_REFUSED);
    let trace = output.parse_json()["trace"].take();
    assert_eq!(trace["guard"], guard, "{output:#?}");
    trace
}

/// Asserts that `requester` can mint a new capability and redeem it.
#[track_caller]
pub fn assert_mints_and_redeems(requester: &BlockingRequester) {
    let capability = requester.mint("a new request");
    assert_eq!(requester.redeem(&capability, "first"), "redeemed");
}

/// Asserts that one mint request fails because the shard has no working minter.
#[track_caller]
pub fn assert_minter_unavailable(requester: &BlockingRequester) {
    let error = requester.try_mint(&MintOptions::new(Hash::default())).unwrap_err();
    assert_eq!(error.code(), Some(&ErrorCode::NoMajority), "{error:?}");
}

/// Returns the paths of the private keys and FROST shares in the data directory of `replica`.
pub fn list_key_files(replica: &ReplicaProcess) -> Vec<PathBuf> {
    let paths = fs::read_dir(&replica.data_directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("signer-")).collect()
}

pub fn remove_key_files(replica: &ReplicaProcess) {
    for path in list_key_files(replica) {
        fs::remove_file(path).unwrap();
    }
}

/// Returns true if an alarm of `replica` contains `text`. Alarms have no codes.
pub fn has_alarm(replica: &ReplicaProcess, text: &str) -> bool {
    replica.get_status()["alarms"].to_string().contains(text)
}

#[track_caller]
pub fn wait_for_alarm(replica: &ReplicaProcess, text: &str) {
    wait_until(&format!("an alarm that contains {text:?}"), || has_alarm(replica, text));
}

/// Writes the file `name` in the working directory of the fixture's commands.
pub fn write_file(shard: &ShardFixture, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(shard.cluster.path(name), contents).unwrap();
}
