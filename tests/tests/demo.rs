//! The `demo` commands that need no database.

use counterfoil_tests::process::{CommandOutput, build_cli_command};
use counterfoil_verify::Error;
use serde_json::Value;

/// Runs `counterfoil demo` with `args`, and returns its JSON report.
#[track_caller]
fn run_demo(args: &[&str]) -> Value {
    CommandOutput::capture(build_cli_command().arg("demo").args(args).arg("--json")).assert_exit_code(0).parse_json()
}

#[test]
fn the_receipts_demo_verifies_a_cosigned_proof_and_rejects_an_altered_one() {
    let report = run_demo(&[]);
    assert!(report["verified"]["checkpoint"]["cosigners"].as_array().unwrap().len() >= 2, "{report}");
    assert_eq!(report["altered"], Error::AlteredBody.to_string());
}

#[test]
fn the_mint_demo_refuses_a_double_spend_a_minority_and_a_stale_minter() {
    let report = run_demo(&["mint"]);
    assert_eq!(report["double_spend"], "spent");
    assert_eq!(report["partition"], "no_majority");
    assert_eq!(report["old_minter"], "REJECT_STALE_EPOCH");
}

#[test]
fn the_signer_demo_shows_each_outcome_of_a_request() {
    let report = run_demo(&["signer"]);
    let states: Vec<_> = report["traces"].as_object().unwrap().values().map(|trace| &trace["state"]).collect();
    assert_eq!(states, ["acked", "expired", "held", "refused", "shadowed", "throttled"]);
}
