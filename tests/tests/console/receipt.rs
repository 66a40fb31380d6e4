//! The receipt page.

use std::fs;

use counterfoil_tests::process::{Cluster, wait_for_convergence};
use counterfoil_verify::Proof;
use serde_json::json;

use crate::{
    browser::Browser,
    support::{abbreviate_hash, append_sample_receipts},
};

#[test]
fn receipt_page_shows_placements_cosigners_and_merkle_path_and_its_proof_verifies() {
    let cluster = Cluster::start(3, &[]);
    let id = &append_sample_receipts(&cluster[0], 21)[10];
    append_sample_receipts(&cluster[1], 21);
    let decision_id = cluster[2].append_receipt(&json!({"outcome": "allow", "refs": [id]}));
    wait_for_convergence(&cluster.replicas);
    let browser = Browser::start_signed_in(&cluster[2]);
    browser.load_route(&format!("#/receipts/{id}"));
    browser.save_screenshot("receipt");

    let feeds = browser.get_texts("[data-name=Feed]");
    assert_eq!(feeds.len(), 2, "{feeds:?}");
    assert!(feeds[0].contains("replica-1"), "{feeds:?}");
    assert!(feeds[1].contains("replica-2"), "{feeds:?}");
    assert_eq!(browser.get_texts("[aria-label=Proof] .badge"), ["Cosigned by the quorum"]);
    let cosigners = browser.get_texts(".cosigners span");
    assert!(cosigners.len() >= 2, "{cosigners:?}");
    assert!(cosigners.iter().all(|name| name.ends_with("/witness")), "{cosigners:?}");
    assert_eq!(browser.get_texts(".receipts a"), [abbreviate_hash(&decision_id)]);

    browser.click_element("#proof");
    let proof_path = browser.wait_for_download(".tlog-proof");
    cluster.run_offline(["verify", proof_path.to_str().unwrap()]).assert_exit_code(0).assert_output_contains(id);
    let proof: Proof = fs::read_to_string(proof_path).unwrap().parse().unwrap();
    let sibling_hashes: Vec<_> =
        proof.path.iter().rev().map(|hash| abbreviate_hash(&hash.to_string()).to_owned()).collect();
    assert_eq!(browser.get_texts(".merkle .sibling text:not(.caption)"), sibling_hashes);
    assert_eq!(browser.get_texts(".merkle .sibling .caption").last().unwrap(), &format!("entry {}", proof.index ^ 1));
    browser.wait_for_text(".merkle .root", abbreviate_hash(&proof.checkpoint.head().root.to_string()));

    let unknown_id = "0".repeat(64);
    browser.load_route(&format!("#/receipts/{unknown_id}"));
    browser.wait_for_text("[role=alert]", &unknown_id);
    browser.assert_no_errors();
}

#[test]
fn receipt_content_is_displayed_verbatim() {
    let cluster = Cluster::start(1, &[]);
    let receipt_text = r#"{"z":9007199254740993,"2":1.50,"1":[1E3,{},[]],"s":"\u0041\"]}\\"}"#;
    cluster[0].append_receipts([receipt_text]);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.wait_for_text(".preview", "z 9007199254740993");
    browser.click_element(".receipts a");
    browser.wait_for_element(".json");
    assert_eq!(browser.get_texts(".json")[0].replace([' ', '\n'], ""), receipt_text);

    browser.click_element(".json a");
    browser.wait_for_text("#total", "1 receipt");
    assert_eq!(browser.evaluate_script("document.querySelector('#query').value"), "z=9007199254740993");
    browser.assert_no_errors();
}

#[test]
fn proof_without_quorum_is_labelled() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.replicas[1].kill();
    let id = cluster[0].append_receipt(&json!({"has_quorum": false}));
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route(&format!("#/receipts/{id}"));
    assert_eq!(browser.get_texts("[aria-label=Proof] .badge"), ["Waiting for the quorum"]);
    browser.click_element("#proof");
    browser.wait_for_text(".outcome", "will not verify");
    browser.assert_no_errors();
}

#[test]
fn signed_receipt_shows_its_payload_and_a_row_shows_the_matching_placement() {
    let cluster = Cluster::start(1, &[]);
    fs::write(cluster.path("action.json"), r#"{"actor": "agent-7"}"#).unwrap();
    let second_token = cluster[0].run_cli(["token", "create", "second"]).expect_success();
    fs::write(cluster.path("second.token"), second_token).unwrap();
    cluster[0].run_cli(["keygen", "agent.key"]).expect_success();
    for token_file in ["replica-1/admin.token", "second.token"] {
        cluster[0]
            .run_cli(["append", "action.json", "--sign", "agent.key", "--token-file", token_file])
            .expect_success();
    }
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route("#/search?writer=second");
    browser.wait_for_text(".who", "second");
    browser.wait_for_text(".preview", "actor agent-7");
    browser.click_element(".receipts a");
    browser.click_element(".json a");
    browser.wait_for_text("#total", "1 receipt");
    browser.assert_no_errors();
}
