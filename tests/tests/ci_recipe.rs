//! `scripts/verify-proofs`, and the step of the GitHub Action that calls it.

use std::{fs, process::Command};

use counterfoil_tests::{
    process::{BINARY_PATH, Cluster, CommandOutput},
    workspace_root,
};
use counterfoil_verify::{Hash, Proof, receipt};
use serde_json::json;

/// The working directory of a CI job, with no running replica. It holds two proofs in `good proofs/`, the artifact
/// `app.tar`, and that artifact's proof `app.tlog-proof`.
struct CiWorkspace {
    cluster: Cluster,
}

impl CiWorkspace {
    fn new() -> Self {
        let mut workspace = Self { cluster: Cluster::start(1, &[]) };
        let replica = &workspace.cluster[0];
        let save_proof =
            |id: &str, name: &str| workspace.write_file(name, &replica.run_cli(["proof", id]).expect_success());
        fs::create_dir(workspace.cluster.path("good proofs")).unwrap();
        for step in ["build", "deploy"] {
            let id = replica.append_receipt(&json!({"step": step}));
            save_proof(&id, &format!("good proofs/{step}.tlog-proof"));
        }
        workspace.write_file("app.tar", "the release");
        let artifact_id = replica.run_cli(["append", "--artifact", "app.tar"]).expect_success();
        save_proof(artifact_id.trim(), "app.tlog-proof");
        workspace.cluster.replicas[0].stop();
        workspace
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.cluster.path(name)).unwrap()
    }

    fn write_file(&self, name: &str, text: &str) {
        fs::write(self.cluster.path(name), text).unwrap();
    }

    /// Flips a bit in the first hash of the Merkle path of the proof in the file `name`.
    fn corrupt_proof(&self, name: &str) {
        let mut proof: Proof = self.read_file(name).parse().unwrap();
        proof.path[0].0[0] ^= 1;
        self.write_file(name, &proof.to_string());
    }

    fn run_script(&self, inputs: &[(&str, &str)]) -> CommandOutput {
        self.run_step(&mut Command::new(workspace_root().join("scripts/verify-proofs")), inputs)
    }

    /// Runs `command` in the Action's environment. Each of `inputs` sets the variable `COUNTERFOIL_<name>`.
    fn run_step(&self, command: &mut Command, inputs: &[(&str, &str)]) -> CommandOutput {
        command.current_dir(self.cluster.temp_directory.path());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GITHUB_ACTION_PATH", workspace_root());
        command.env("COUNTERFOIL_BINARY", &*BINARY_PATH).env("COUNTERFOIL_POLICY", &self.cluster.policy_file);
        // GitHub passes an omitted input as an empty string.
        let default_inputs = [("ARTIFACT", ""), ("RECEIPT", ""), ("JUNIT", "")];
        for (name, value) in default_inputs.iter().chain(inputs) {
            command.env(format!("COUNTERFOIL_{name}"), value);
        }
        CommandOutput::capture(command)
    }
}

#[test]
fn valid_proofs_pass_and_one_altered_proof_fails_the_job() {
    let workspace = CiWorkspace::new();
    let inputs = [("PROOFS", "good proofs\n\napp.tlog-proof\n"), ("JUNIT", "reports/proofs.xml")];
    let count_in_report = |tag: &str| workspace.read_file("reports/proofs.xml").matches(tag).count();
    workspace.run_script(&inputs).assert_exit_code(0);
    assert_eq!(count_in_report("<testcase "), 3);
    assert_eq!(count_in_report("<failure"), 0);

    workspace.corrupt_proof("good proofs/deploy.tlog-proof");
    workspace.run_script(&inputs).assert_exit_code(1).assert_output_contains("deploy.tlog-proof");
    assert_eq!(count_in_report("<testcase "), 3);
    assert_eq!(count_in_report("<failure"), 1);
}

#[test]
fn a_proof_is_bound_to_its_artifact_or_receipt() {
    let workspace = CiWorkspace::new();
    let artifact_inputs = [("PROOFS", "app.tlog-proof"), ("ARTIFACT", "app.tar")];
    let receipt_inputs = [("PROOFS", "good proofs/build.tlog-proof"), ("RECEIPT", "the step.json")];
    workspace.write_file("the step.json", r#"{"step":"build"}"#);
    workspace.run_script(&artifact_inputs).assert_exit_code(0);
    workspace.run_script(&receipt_inputs).assert_exit_code(0);

    workspace.write_file("app.tar", "another release");
    workspace.write_file("the step.json", r#"{"step":"other"}"#);
    let new_digest = Hash::digest("another release").to_string();
    workspace.run_script(&artifact_inputs).assert_exit_code(1).assert_output_contains(&new_digest);
    let new_id = receipt::id(workspace.read_file("the step.json").as_bytes()).unwrap().to_string();
    workspace.run_script(&receipt_inputs).assert_exit_code(1).assert_output_contains(&new_id);
}

#[test]
fn a_job_without_proofs_or_without_a_policy_fails() {
    let workspace = CiWorkspace::new();
    workspace.run_script(&[("PROOFS", " \n")]).assert_exit_code(2).assert_output_contains("COUNTERFOIL_PROOFS");
    workspace
        .run_script(&[("PROOFS", "app.tlog-proof"), ("POLICY", "")])
        .assert_exit_code(2)
        .assert_output_contains("COUNTERFOIL_POLICY");

    fs::create_dir(workspace.cluster.path("no-proofs")).unwrap();
    workspace.run_script(&[("PROOFS", "no-proofs")]).assert_exit_code(3).assert_output_contains("no-proofs");
}

#[test]
fn inputs_are_paths_and_never_options_or_code() {
    let workspace = CiWorkspace::new();
    for name in ["--help", "$(touch executed) *"] {
        // No file has that name yet.
        workspace.run_script(&[("PROOFS", name)]).assert_exit_code(2).assert_output_contains(name);
        workspace.write_file(name, &workspace.read_file("app.tlog-proof"));
        workspace.run_script(&[("PROOFS", name)]).assert_exit_code(0).assert_output_contains(name);
    }
    assert!(!workspace.cluster.path("executed").exists());
}

#[test]
fn the_action_step_suspends_workflow_commands_and_keeps_the_exit_code() {
    let action = fs::read_to_string(workspace_root().join("action.yml")).unwrap();
    let (_, step_script) = action.rsplit_once("run: |\n").unwrap();
    assert!(!step_script.contains("${{"), "GitHub expands an expression inside a script, which allows code injection");

    let workspace = CiWorkspace::new();
    workspace.corrupt_proof("app.tlog-proof");
    for (proofs, exit_code) in [("good proofs", 0), ("app.tlog-proof", 1)] {
        let mut shell = Command::new("bash");
        shell.args(["--noprofile", "--norc", "-eo", "pipefail", "-c", step_script]);
        let log = workspace.run_step(&mut shell, &[("PROOFS", proofs)]).assert_exit_code(exit_code).stdout;
        let resume_token = log.lines().next().unwrap().strip_prefix("::stop-commands::").unwrap();
        assert_eq!(resume_token.len(), 32);
        assert_eq!(log.lines().last().unwrap(), format!("::{resume_token}::"));
    }
}
