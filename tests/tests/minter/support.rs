//! Helpers that the modules of this suite share.

use std::{fmt::Debug, fs};

use counterfoil_api::ErrorCode;
use counterfoil_client::{Error as ClientError, MintOptions};
use counterfoil_tests::{
    process::ReplicaProcess,
    shard::{BlockingRequester, ShardFixture, retry_while_unavailable},
    wait_until,
};
use counterfoil_verify::{Hash, shard::Capability};
use serde_json::Value;

/// Returns the replica's code for a request that must have failed with a problem document.
#[track_caller]
pub fn expect_error_code<T: Debug>(result: Result<T, ClientError>) -> ErrorCode {
    let error = result.expect_err("the request must fail");
    let Some(code) = error.code() else { panic!("the error has no problem document: {error:?}") };
    code.clone()
}

/// Repeats the redemption `attempt` until its outcome is known, and returns the replica's code if it is refused.
#[track_caller]
pub fn redeem_capability(
    requester: &BlockingRequester,
    capability: &Capability,
    attempt: &str,
) -> Result<(), ErrorCode> {
    match retry_while_unavailable(|| requester.try_redeem(capability, attempt)) {
        Ok(_) => Ok(()),
        failure => Err(expect_error_code(failure)),
    }
}

/// Asserts that `requester` can mint a new capability and redeem it.
#[track_caller]
pub fn assert_mints_and_redeems(requester: &BlockingRequester) {
    let capability = requester.mint("a new request");
    assert_eq!(redeem_capability(requester, &capability, "first"), Ok(()));
}

/// Asserts that one mint request fails with `expected_code`.
#[track_caller]
pub fn assert_mint_fails(requester: &BlockingRequester, expected_code: ErrorCode) {
    assert_eq!(expect_error_code(requester.try_mint(&build_mint_options())), expected_code);
}

/// Returns the options for a capability of the shard `main` whose request digest is irrelevant.
pub fn build_mint_options() -> MintOptions {
    MintOptions::new(Hash::default())
}

/// Returns the decisions with `code` that `replica` stores, newest first.
pub fn list_decisions(replica: &ReplicaProcess, code: &ErrorCode) -> Vec<Value> {
    let page = replica.get_json(&format!("/v1/receipts?kind=decision&where=code={code}&limit=1000"));
    page["receipts"].as_array().unwrap().iter().map(|hit| hit["receipt"].clone()).collect()
}

/// Waits until an alarm of `replica` contains `text`. Alarms have no codes.
#[track_caller]
pub fn wait_for_alarm(replica: &ReplicaProcess, text: &str) {
    wait_until(&format!("an alarm that contains {text:?}"), || {
        replica.get_status()["alarms"].to_string().contains(text)
    });
}

/// Writes the file `name` in the working directory of the fixture's commands.
pub fn write_file(shard: &ShardFixture, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(shard.cluster.path(name), contents).unwrap();
}

pub fn kill_all_replicas(shard: &mut ShardFixture) {
    for replica in &mut shard.cluster.replicas {
        replica.kill();
    }
}

pub fn restart_all_replicas(shard: &mut ShardFixture) {
    for replica in &mut shard.cluster.replicas {
        replica.restart();
    }
}
