//! Changes that need two owners: propose, sign, commit.

use std::fs;

use counterfoil_client::owner::OwnerError;
use counterfoil_tests::process::{Cluster, CommandOutput, ReplicaProcess, build_cli_command, wait_for_convergence};
use counterfoil_verify::Policy;
use serde_json::json;

use crate::support::{fetch_and_verify_proof, get_owner_key_path, path_to_str};

/// Starts one replica with the owners `owner` and `bob`, and a recovery key. It also creates keys for `carol` and
/// `mallory`.
fn start_with_two_owners() -> Cluster {
    let cluster = Cluster::start(1, &[]);
    for name in ["bob", "carol", "mallory", "recovery"] {
        cluster.run_offline(["keygen", &format!("{name}.key")]).expect_success();
    }
    cluster[0].run_cli(["owner", "add", "bob.key.pub"]).assert_exit_code(2).assert_output_contains("--recovery");
    let output = cluster[0].run_cli(["owner", "add", "bob.key.pub", "--recovery", "recovery.key.pub", "--json"]);
    assert_eq!(output.assert_exit_code(0).parse_json()["committed"], true);
    cluster
}

fn list_owner_names(replica: &ReplicaProcess) -> Vec<String> {
    let report = replica.run_cli(["owner", "list", "--json"]).assert_exit_code(0).parse_json();
    let keys = report["sides"][0]["owners"].as_array().unwrap();
    keys.iter().map(|key| key.as_str().unwrap().split('+').next().unwrap().into()).collect()
}

#[track_caller]
fn sign_proposal(cluster: &Cluster, proposal_file: &str, key_file: &str) {
    cluster.run_offline(["owner", "sign", proposal_file, "--key", key_file]).expect_success();
}

#[test]
fn invite_needs_the_signatures_of_both_owners() {
    let cluster = start_with_two_owners();
    let report = cluster[0]
        .run_cli(["invite", "new", "--out", "new.invite", "--proposal", "proposal", "--json"])
        .assert_exit_code(4)
        .parse_json();
    assert_eq!(report["committed"], false);
    assert_eq!(report["signatures_missing"], 1);
    cluster
        .run_offline(["owner", "show", "proposal"])
        .assert_exit_code(0)
        .assert_output_contains("invite new")
        .assert_output_contains("witness");

    let proposal = fs::read_to_string(cluster.path("proposal")).unwrap();
    fs::write(cluster.path("altered"), proposal.replace(r#""role":"witness""#, r#""role":"writer""#)).unwrap();
    cluster
        .run_offline(["owner", "sign", "altered", "--key", "bob.key"])
        .assert_exit_code(1)
        .assert_output_contains(&OwnerError::ProposalAltered { signer: "owner".into() }.to_string());
    // Without a policy, `owner show` has no key with which to detect the change.
    CommandOutput::capture(build_cli_command().args(["owner", "show"]).arg(cluster.path("altered")))
        .assert_exit_code(0)
        .assert_output_contains("Not checked");
    cluster
        .run_offline(["serve", "--listen", "127.0.0.1:0", "--join", "new.invite", "--dir", "new"])
        .assert_exit_code(5);
    // Neither the first owner again nor a non-owner counts as the second signer.
    for key_file in [&get_owner_key_path(&cluster), "mallory.key"] {
        fs::write(cluster.path("incomplete"), &proposal).unwrap();
        sign_proposal(&cluster, "incomplete", key_file);
        cluster[0].run_cli(["owner", "commit", "incomplete"]).assert_exit_code(5);
    }

    sign_proposal(&cluster, "proposal", "bob.key");
    cluster[0].run_cli(["owner", "commit", "proposal"]).expect_success();
    // Committing is idempotent.
    cluster[0].run_cli(["owner", "commit", "proposal"]).expect_success();
    let joined = ReplicaProcess::start(&cluster.path("new"), &["--join", path_to_str(&cluster.path("new.invite"))]);
    wait_for_convergence([&cluster[0], &joined]);
    assert_eq!(list_owner_names(&joined), ["owner", "bob"]);
    // The policy was pinned when there was one owner.
    let id = joined.append_receipt(&json!({"admitted": "by two"}));
    fetch_and_verify_proof(&cluster, &cluster[0], &id);
}

#[test]
fn recovery_key_replaces_one_lost_owner_but_is_insufficient_alone() {
    let cluster = start_with_two_owners();
    let replica = &cluster[0];
    fs::remove_file(get_owner_key_path(&cluster)).unwrap();
    replica.run_cli(["owner", "add", "carol.key.pub", "--key", "mallory.key"]).assert_exit_code(5);
    replica
        .run_cli(["owner", "add", "carol.key.pub", "--key", "recovery.key", "--proposal", "add"])
        .assert_exit_code(4);
    replica.run_cli(["owner", "commit", "add"]).assert_exit_code(5);
    sign_proposal(&cluster, "add", "bob.key");
    replica.run_cli(["owner", "commit", "add"]).expect_success();

    replica.run_cli(["owner", "retire", "owner", "--key", "bob.key", "--proposal", "retire"]).assert_exit_code(4);
    sign_proposal(&cluster, "retire", "carol.key");
    replica.run_cli(["owner", "commit", "retire"]).expect_success();
    assert_eq!(list_owner_names(replica), ["bob", "carol"]);
    let id = replica.append_receipt(&json!({"under": "new owners"}));
    fetch_and_verify_proof(&cluster, replica, &id);

    let pinned_policy: Policy = fs::read_to_string(&cluster.policy_file).unwrap().parse().unwrap();
    let current_policy: Policy = replica.run_cli(["policy", "export"]).expect_success().parse().unwrap();
    let weakness = pinned_policy.describe_weakness(&current_policy, &[]).unwrap();
    replica.run_cli(["status"]).assert_exit_code(0).assert_output_contains(&weakness);
}

#[test]
fn proposal_superseded_by_another_change_is_rejected() {
    let cluster = start_with_two_owners();
    let propose_owner = |name: &str| {
        let output = cluster[0].run_cli(["owner", "add", &format!("{name}.key.pub"), "--proposal", name, "--json"]);
        let record_id = output.assert_exit_code(4).parse_json()["record"].as_str().unwrap().to_owned();
        sign_proposal(&cluster, name, "bob.key");
        record_id
    };
    propose_owner("carol");
    let superseded_id = propose_owner("mallory");
    cluster[0].run_cli(["owner", "commit", "carol"]).expect_success();
    cluster[0].run_cli(["owner", "commit", "mallory"]).assert_exit_code(5).assert_output_contains(&superseded_id);
    assert_eq!(list_owner_names(&cluster[0]), ["owner", "bob", "carol"]);
}
