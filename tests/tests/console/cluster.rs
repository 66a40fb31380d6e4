//! The cluster page.

use std::fs;

use counterfoil_tests::process::{Cluster, wait_for_convergence};

use crate::{
    browser::Browser,
    support::{abbreviate_hash, append_sample_receipts},
};

#[test]
fn page_shows_a_lagging_peer_and_a_stopped_replica() {
    let mut cluster = Cluster::start(3, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    let superroot = wait_for_convergence(&cluster.replicas);
    browser.load_route("#/cluster");
    browser.wait_for_text(".figures", abbreviate_hash(&superroot));
    browser.wait_for_text("#alarms", "No alarms");
    assert_eq!(browser.get_texts("[aria-label=Feeds] .badge"), ["Cosigned"; 3]);
    browser.click_element("[aria-label=Policy] button");
    let downloaded_policy = fs::read_to_string(browser.wait_for_download(".policy")).unwrap();
    assert_eq!(downloaded_policy, cluster[0].get_json("/v1/policy")["policy"]);

    browser.wait_for_text("[aria-label=Peers] tr:last-child [data-name=Lag]", "0 entries");
    cluster.replicas[2].kill();
    append_sample_receipts(&cluster[0], 25);
    browser.wait_for_text("[data-name=Lag]", "25 entries");
    browser.wait_for_text("[aria-label=Peers] .badge", "Not connected");
    browser.save_screenshot("cluster");

    cluster.replicas[0].kill();
    browser.wait_for_text("#alarms [role=alert]", "out of date");
    browser.assert_no_errors();
}

#[test]
fn retired_replica_shows_its_alarm() {
    let cluster = Cluster::start(3, &[]);
    let browser = Browser::start_signed_in(&cluster[2]);
    browser.load_route("#/cluster");
    cluster[0].run_cli(["retire", "replica-3"]).expect_success();
    browser.wait_for_text("#alarms [role=alert]", "no longer a member");
    browser.assert_no_errors();
}
