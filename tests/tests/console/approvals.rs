//! Approving and rejecting a broker's requests in the browser.

use std::fs;

use counterfoil_tests::broker::{BrokerFixture, build_sql_call, expect_str};
use serde_json::json;

use crate::{
    browser::{Browser, PHONE_WIDTH},
    support::abbreviate_hash,
};

#[test]
fn request_is_shown_in_full_signed_in_the_browser_and_tracked_to_its_outcome() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let browser = Browser::start_signed_in(fixture.first_replica());
    browser.load_route("#/approvals");
    browser.wait_for_text(".empty", "Nothing is waiting");
    let mut call = build_sql_call("refunds", "INSERT INTO orders\nVALUES (1, '<img src=x>\u{202e}p\u{430}id')");
    call["sql"]["hold"] = true.into();
    let mut agent = broker.send_call(&call);
    let request = agent.read_reply()["request"].take();
    browser.click_element("[aria-label=Waiting] td a");
    browser.wait_for_text("#stands", "Waiting for a person");
    let displayed_prompt = browser.get_texts("#shown").remove(0);
    assert!(displayed_prompt.contains(r"  | VALUES (1, '<img src=x>\u{202e}p\u{430}id')"));
    browser.save_screenshot("approval");

    fixture.run_cli(&["keygen", "mallory.key"]).expect_success();
    for (key_file, expected_alert) in [("alice.key.pub", "not a private key"), ("mallory.key", "not an approver")] {
        browser.fill_input("#key", fixture.path(key_file).to_str().unwrap());
        browser.click_element("#approve");
        browser.wait_for_text("[role=alert]", expected_alert);
    }
    // The key file is saved as UTF-16LE, with a byte order mark and CRLF.
    let windows_text = format!("\u{feff}{}\r\n", fixture.read_file("alice.key").trim());
    let utf16_bytes: Vec<_> = windows_text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(fixture.path("utf16.key"), utf16_bytes).unwrap();
    browser.fill_input("#key", fixture.path("utf16.key").to_str().unwrap());
    browser.click_element("#approve");
    let ticket = agent.read_final_reply()["ticket"].take();
    assert_eq!(fixture.wait_for_step(&request, "approval")["shown"], displayed_prompt);
    browser.wait_for_text("#stands", "Approved, not run");
    assert_eq!(broker.call_and_wait(&json!({"ticket": ticket}))["status"], "committed");
    browser.wait_for_text("#stands", "Committed");

    let mut agent = broker.send_call(&build_sql_call("refunds", "DELETE FROM orders"));
    let second_request = agent.read_reply()["request"].take();
    browser.click_element("nav a[href='#/approvals']");
    browser.wait_for_text("[aria-label=Waiting] td a", abbreviate_hash(expect_str(&second_request)));
    browser.save_screenshot("approvals");
    browser.click_element("[aria-label=Waiting] td a");
    browser.wait_for_text("#stands", "Waiting for a person");
    browser.click_element("#reject");
    assert_eq!(agent.read_final_reply()["status"], "rejected");
    assert_eq!(fixture.count_orders(), "1");
    browser.wait_for_text("#stands", "Rejected");
    browser.emulate_display(PHONE_WIDTH, "dark");
    assert_eq!(browser.measure_horizontal_overflow(), 0);
    browser.assert_no_errors();
}
