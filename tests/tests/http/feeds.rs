//! Feeds served as standard tiled logs.

use counterfoil_api::ErrorCode;
use counterfoil_tests::process::{CommandOutput, build_cli_command, wait_for_convergence};
use counterfoil_verify::{
    Hash, SignedCheckpoint,
    tile::{Tile, TiledLog},
};
use serde_json::json;

use crate::support::{JSON, SingleReplica, expect_json, expect_problem};

/// Appends enough receipts for two full tiles and a partial one, and returns the URL path of the feed.
fn populate_feed(replica: &SingleReplica) -> String {
    replica.append_receipts((0..600).map(|number| json!({"confidential": number})));
    let last_result = expect_json(replica.post_receipts("?wait=quorum", JSON, "{}"), 201);
    format!("/feeds/{}", Hash::digest(last_result["origin"].as_str().unwrap()))
}

/// Runs `counterfoil audit` on the feed's URL, with the policy but no token.
fn audit_anonymously(replica: &SingleReplica, feed_path: &str) -> CommandOutput {
    let feed_url = format!("{}{feed_path}", replica.url);
    let mut command = build_cli_command();
    command.args(["audit", &feed_url, "--json", "--policy"]).arg(replica.policy_file());
    CommandOutput::capture(&mut command)
}

#[test]
fn checkpoint_and_tiles_match_the_status_root_and_expose_no_content() {
    let replica = SingleReplica::start(&[]);
    let feed_path = populate_feed(&replica);
    let checkpoint_text = replica.http_get(&format!("{feed_path}/checkpoint")).text().unwrap();
    let checkpoint: SignedCheckpoint = checkpoint_text.parse().unwrap();
    let head = replica.read_policy().verify_checkpoint(&checkpoint).unwrap().checkpoint.head;
    let feed_status = &replica.get_status()["feeds"][0];
    assert_eq!(feed_status["size"], head.size);
    assert_eq!(feed_status["root"], json!(head.root));

    let fetch_file = |path: &str| {
        let response = replica.http_get(&format!("{feed_path}/{path}"));
        response.error_for_status().unwrap().bytes().unwrap()
    };
    let fetch_tile = |tile: Tile| Ok::<_, counterfoil_verify::Error>(fetch_file(&tile.to_string()).to_vec());
    let mut tiled_log = TiledLog::open(head, fetch_tile).unwrap();
    let verified_count: u64 = (0..3).map(|bundle_index| tiled_log.verify_bundle(bundle_index).unwrap()).sum();
    assert_eq!(verified_count, head.size);
    assert_eq!(fetch_file("tile/0/000.p/5"), fetch_file("tile/0/000")[..5 * size_of::<Hash>()]);
    assert!(!String::from_utf8_lossy(&fetch_file("tile/entries/001")).contains("confidential"));

    let missing_tiles = ["0/002", "0/003.p/1", "1/000.p/3", "63/000", "entries/x999/x999/999", "0/0", "0/000.p/0", "a"];
    for tile_path in missing_tiles {
        expect_problem(replica.http_get(&format!("{feed_path}/tile/{tile_path}")), 404, ErrorCode::NotFound);
    }
}

#[test]
fn anonymous_audit_by_tile_url_requires_public_feeds() {
    let mut replica = SingleReplica::start(&[]);
    let feed_path = populate_feed(&replica);
    audit_anonymously(&replica, &feed_path).assert_exit_code(5).assert_output_contains("token");

    assert!(replica.stop().success());
    replica.restart_with_flags(&["--public-feeds"]);
    wait_for_convergence([&*replica]);
    let report = audit_anonymously(&replica, &feed_path).assert_exit_code(0).parse_json();
    assert_eq!(report["entries"], replica.get_feed_size());
}
