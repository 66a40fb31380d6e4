//! Signing in and out.

use counterfoil_tests::process::Cluster;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    browser::{Browser, ENTER},
    support::append_sample_receipts,
};

#[test]
fn deep_link_opens_after_sign_in_and_the_token_stays_in_session_storage() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start();
    append_sample_receipts(&cluster[0], 6);
    browser.open_url(&format!("{}/#/search?where=actor%3Dagent-7", cluster[0].url));
    browser.wait_for_text("h1", "Sign in");
    browser.save_screenshot("sign-in");
    browser.sign_in(&cluster[0].token);
    browser.reload_page();
    assert_eq!(browser.get_texts("#total"), ["2 receipts"]);

    let stored_values =
        browser.evaluate_script("[Object.values(sessionStorage), localStorage.length, document.cookie]");
    assert_eq!(stored_values, json!([[cluster[0].token], 0, ""]));
    let urls =
        browser.evaluate_script("[location.href, ...performance.getEntries().map((entry) => entry.name)]").to_string();
    assert!(urls.contains("/v1/receipts"), "{urls}");
    assert!(!urls.contains(&cluster[0].token), "{urls}");

    browser.click_element("#sign-out");
    browser.wait_for_text("h1", "Sign in");
    assert_eq!(browser.evaluate_script("sessionStorage.length"), 0);
    browser.assert_no_errors();
}

#[test]
fn invalid_token_is_rejected_and_a_revoked_token_signs_out() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start();
    browser.open_url(&format!("{}/console", cluster[0].url));
    let response = cluster[0].build_anonymous_request(Method::GET, "/v1/status").bearer_auth("wrong").send().unwrap();
    let problem: Value = response.json().unwrap();
    assert_eq!(problem["code"], "unauthenticated");
    for (token, expected_alert) in [("wrong", problem["detail"].as_str().unwrap()), ("two words", "not a token")] {
        browser.fill_input("#token", &format!("{token}{ENTER}"));
        browser.wait_for_text("[role=alert]", expected_alert);
        assert_eq!(browser.evaluate_script("sessionStorage.length"), 0);
    }

    let token = cluster[0].run_cli(["token", "create", "auditor"]).expect_success();
    browser.sign_in(token.trim());
    cluster[0].run_cli(["token", "revoke", "auditor"]).expect_success();
    browser.click_element("#search");
    browser.wait_for_text(".sign-in", "You were signed out");
    assert_eq!(browser.evaluate_script("sessionStorage.length"), 0);
    browser.assert_no_errors();
}
