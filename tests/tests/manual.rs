//! Checks that the tests that CLAIMS.md cites exist, and that the README's commands work.

use std::{fs, net::TcpListener, os::unix::fs::symlink, process::Command};

use counterfoil_tests::{
    process::{BINARY_PATH, CommandOutput},
    workspace_root,
};

#[test]
fn every_claim_names_tests_that_exist() {
    let mut missing_tests = Vec::new();
    // Each claim starts with a bold sentence.
    for claim in read_repository_file("CLAIMS.md").split("\n**").skip(1) {
        let citations: Vec<_> = claim.lines().filter_map(parse_citation).collect();
        assert!(!citations.is_empty(), "this claim cites no test: {claim}");
        for (path, test_name) in citations {
            let source = fs::read_to_string(workspace_root().join(path));
            if !source.is_ok_and(|source| source.contains(&format!("fn {test_name}("))) {
                missing_tests.push(format!("{path}::{test_name}"));
            }
        }
    }
    assert!(missing_tests.is_empty(), "CLAIMS.md cites tests that do not exist: {missing_tests:#?}");
}

#[test]
fn the_readme_commands_give_the_documented_results() {
    let readme = read_repository_file("README.md");
    let (_, after_install) = readme.split_once("cargo install --locked --path cli\n").unwrap();
    let (commands, _) = after_install.split_once("```").unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let commands =
        commands.replace("127.0.0.1:4680", &address).replace(" serve ", &format!(" serve --listen {address} "));
    // The trap stops the replica if a command fails before the README's own `kill`.
    let script = format!("trap 'kill $! || true' EXIT\n{commands}");

    let home_directory = tempfile::tempdir().unwrap();
    // The commands read sample files from cli/.
    symlink(workspace_root().join("cli"), home_directory.path().join("cli")).unwrap();
    let search_path = format!("{}:/usr/bin:/bin", BINARY_PATH.parent().unwrap().display());
    let mut shell = Command::new("bash");
    shell.env_clear().env("HOME", home_directory.path()).env("PATH", search_path);
    shell.current_dir(home_directory.path()).args(["-ec", &script]);

    // The last command verifies an altered proof, and the README quotes its error.
    CommandOutput::capture(&mut shell)
        .assert_exit_code(1)
        .assert_output_contains("Complete:")
        .assert_output_contains("Verified first.tlog-proof")
        .assert_output_contains("inclusion check failed");
}

/// Parses the list item ``- `PATH::TEST_NAME` ``, where `PATH` is relative to the repository root.
fn parse_citation(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix("- `")?.strip_suffix('`')?.split_once("::")
}

fn read_repository_file(path: &str) -> String {
    fs::read_to_string(workspace_root().join(path)).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
}
