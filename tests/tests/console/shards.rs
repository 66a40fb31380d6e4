//! The shards page.

use counterfoil_client::MintOptions;
use counterfoil_tests::{partition_proxy::PartitionProxy, process::Cluster, shard::ShardFixture};
use counterfoil_verify::Hash;

use crate::browser::{Browser, PHONE_WIDTH};

#[test]
fn page_shows_a_hold_a_kill_a_ceremony_its_quarantine_and_a_lost_majority() {
    let proxy = PartitionProxy::default();
    let shard = ShardFixture::from_cluster(proxy.start_cluster(3, &[]), &[]);
    let browser = Browser::start_signed_in(&shard.cluster[1]);
    browser.load_route("#/shards");
    browser.wait_for_text("[data-shard=main] .notice", "main is minting");

    shard.create_uncommitted_redemption(&proxy);
    shard.run_ceremony(1, "The <b>minter</b> is partitioned.", &[]);
    proxy.clear_partition();
    browser.wait_for_text("[aria-label=Epochs] tr:first-child [data-name=Reason]", "The <b>minter</b> is partitioned.");
    browser.wait_for_text("[aria-label=Quarantine] [data-name=Epoch]", "1");
    browser.wait_for_element("[aria-label=Quarantine] [data-name=Verdict] a");

    let requester_table = shard.build_requester_table("new-requester", "[\"capability\"]", "100/s");
    shard
        .set_register("main", &format!("purpose.capability.kind = \"capability\"\n{requester_table}"))
        .expect_success();
    let requester = shard.create_named_requester("new-requester", 1);
    let mint_error = requester.try_mint(&MintOptions::new(Hash::default())).unwrap_err();
    assert_eq!(mint_error.to_code_string(), "held");
    browser.wait_for_text("[aria-label='Held requests'] [data-name=Requester]", "new-requester");
    browser.wait_for_text("[aria-label=Requesters] .badge", "probation");
    browser.save_screenshot("shards");
    shard.cluster[0].run_cli(["signer", "kill", "capability"]).expect_success();
    browser.wait_for_text("[aria-label=Purposes] .badge", "killed");

    browser.emulate_display(PHONE_WIDTH, "dark");
    assert_eq!(browser.measure_horizontal_overflow(), 0);
    proxy.isolate_processes([shard.cluster[1].pid()]);
    browser.wait_for_text("[role=alert]", "No minter with a majority");
}

#[test]
fn page_without_a_shard_shows_the_setup_command() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route("#/shards");
    browser.wait_for_text(".empty", "counterfoil signer setup");
    browser.assert_no_errors();
}
