//! The case list and the case page.

use counterfoil_tests::process::Cluster;
use reqwest::Method;
use serde_json::json;

use crate::{
    browser::{Browser, ENTER},
    support::{abbreviate_hash, append_sample_receipts, create_case},
};

#[test]
fn case_can_be_created_edited_and_proved() {
    let cluster = Cluster::start(1, &[]);
    let ids = append_sample_receipts(&cluster[0], 2);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route("#/cases");
    browser.wait_for_text(".empty", "No cases yet");
    browser.fill_input("#new-title", &format!("Refunds over the limit{ENTER}"));
    browser.wait_for_text("h1", "Refunds over the limit");
    let fetch_case = || cluster[0].get_json("/v1/cases")["cases"][0].take();
    let case_id = fetch_case()["id"].as_str().unwrap().to_owned();

    browser.click_element("#status [value=investigating]");
    browser.fill_input("#assignee", &format!("audit-team{ENTER}"));
    browser.wait_for_text("#state", "Investigating");
    browser.fill_input("#note", "Two refunds.\nOne approval.");
    browser.click_element("#add-note");
    browser.wait_for_text(".notes", "Two refunds.\nOne approval.");
    browser.fill_input("#link", &format!("{}{ENTER}", ids[0]));
    browser.wait_for_text(".receipts", "refund order 0");

    browser.load_route(&format!("#/receipts/{}", ids[1]));
    browser.click_element(&format!("#case [value='{case_id}']"));
    browser.click_element("#add");
    browser.click_element(".outcome a");
    browser.wait_for_text(".receipts", "refund order 1");
    browser.save_screenshot("case");
    browser.click_element(&format!("[aria-label='Unlink {}']", abbreviate_hash(&ids[0])));
    browser.wait_for_text(".history", "unlinked");
    let saved_case = fetch_case();
    assert_eq!(saved_case["assignee"], "audit-team");
    assert_eq!(saved_case["receipts"], json!([ids[1]]));

    browser.fill_input("#assignee", ENTER);
    browser.wait_for_text(".history", "removed the assignee");
    assert!(fetch_case()["assignee"].is_null());
    assert_eq!(browser.get_texts(".history li").len(), 7);
    browser.click_element(".history button");
    let proof_path = browser.wait_for_download(".tlog-proof");
    cluster.run_offline(["verify", proof_path.to_str().unwrap()]).assert_exit_code(0);

    browser.load_route("#/cases");
    assert_eq!(browser.get_texts("td")[..4], ["Refunds over the limit", "Investigating", "Nobody", "1"]);
    browser.save_screenshot("cases");
    browser.assert_no_errors();
}

#[test]
fn saving_one_field_preserves_a_concurrent_edit_of_another() {
    let cluster = Cluster::start(1, &[]);
    let case_id = create_case(&cluster[0], &json!({"title": "First title"}));
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route(&format!("#/cases/{case_id}"));
    let rename_request =
        cluster[0].build_request(Method::POST, &format!("/v1/cases/{case_id}")).json(&json!({"title": "Second title"}));
    rename_request.send().unwrap().error_for_status().unwrap();
    browser.click_element("#status [value=closed]");
    browser.click_element("#save");
    browser.wait_for_text("#state", "Closed");
    assert_eq!(browser.get_texts("h1"), ["Second title"]);
    browser.assert_no_errors();
}

#[test]
fn read_only_token_gets_a_scope_error_and_keeps_its_draft() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start();
    let case_id = create_case(&cluster[0], &json!({"title": "Read only"}));
    browser.open_url(&format!("{}/#/cases/{case_id}", cluster[0].url));
    let token = cluster[0].run_cli(["token", "create", "auditor", "--scope", "read"]).expect_success();
    browser.sign_in(token.trim());
    browser.fill_input("#note", "A draft");
    browser.click_element("#add-note");
    browser.wait_for_text("[role=alert]", "write scope");
    assert_eq!(browser.evaluate_script("document.querySelector('#note').value"), "A draft");
    browser.assert_no_errors();
}
