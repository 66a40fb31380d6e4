//! `--url` with several replicas.

use std::fs;

use counterfoil_tests::process::{Cluster, CommandOutput, wait_for_convergence};

fn join_urls(cluster: &Cluster, indexes: [usize; 2]) -> String {
    indexes.map(|index| cluster[index].url.as_str()).join(",")
}

#[test]
fn commands_use_the_next_url_when_the_first_is_down() {
    let mut cluster = Cluster::start(3, &[]);
    let token = cluster[0].run_cli(["token", "create", "ci"]).expect_success();
    fs::write(cluster.path("ci.token"), token).unwrap();
    fs::write(cluster.path("receipt.json"), r#"{"action": "login"}"#).unwrap();
    wait_for_convergence(&cluster.replicas);
    cluster.replicas[0].kill();
    let urls = join_urls(&cluster, [0, 1]);
    let run_with_urls =
        |args: &[&str]| cluster.run_offline([args, &["--url", &urls, "--token-file", "ci.token"]].concat());

    let status = run_with_urls(&["status", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(status["replica"]["name"], "replica-2");
    let id = run_with_urls(&["append", "receipt.json", "--wait"]).expect_success();
    let proof = run_with_urls(&["proof", id.trim(), "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(proof["quorum"], true);
}

#[test]
fn the_data_directory_token_goes_only_to_its_own_replica() {
    let mut cluster = Cluster::start(2, &[]);
    let get_status = |cluster: &Cluster, indexes| {
        let mut command = cluster[0].build_command();
        CommandOutput::capture(command.env("COUNTERFOIL_URL", join_urls(cluster, indexes)).args(["status", "--json"]))
    };
    // The second replica accepts the first one's token, so it refuses a request only if that token is absent.
    let mut command = cluster[0].build_command();
    command.env("COUNTERFOIL_TOKEN", &cluster[0].token).args(["status", "--url", &cluster[1].url]);
    CommandOutput::capture(&mut command).assert_exit_code(0);

    assert_eq!(get_status(&cluster, [0, 1]).assert_exit_code(0).parse_json()["replica"]["name"], "replica-1");
    get_status(&cluster, [1, 0]).assert_exit_code(5);
    cluster.replicas[1].kill();
    assert_eq!(get_status(&cluster, [1, 0]).assert_exit_code(0).parse_json()["replica"]["name"], "replica-1");
    cluster.replicas[1].restart();
    cluster.replicas[0].kill();
    get_status(&cluster, [0, 1]).assert_exit_code(5);
}

#[test]
fn rotate_rejects_several_urls() {
    let cluster = Cluster::start(2, &[]);
    cluster[0].run_cli(["rotate", "--url", &join_urls(&cluster, [0, 1])]).assert_exit_code(2);
    cluster[0].run_cli(["rotate", "--url", &cluster[0].url]).assert_exit_code(0);
}
