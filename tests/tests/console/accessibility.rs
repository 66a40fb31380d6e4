//! Keyboard navigation, narrow viewports and the dark color scheme.

use counterfoil_tests::process::Cluster;
use serde_json::json;

use crate::{
    browser::{Browser, DESKTOP_WIDTH, END, ENTER, PHONE_WIDTH},
    support::{append_sample_receipts, create_case},
};

#[test]
fn keyboard_navigation_works_from_sign_in_to_a_case_note() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start();
    let ids = append_sample_receipts(&cluster[0], 9);
    browser.open_url(&cluster[0].url);
    browser.wait_for_element("#token:focus");
    browser.press_keys(&format!("{}{ENTER}", cluster[0].token));
    browser.tab_to_element("#query");
    browser.press_keys(&format!("n=4{ENTER}"));
    browser.wait_for_text("#total", "1 receipt");
    assert!(browser.has_focus("#query"));

    browser.tab_to_element(".plot a");
    browser.press_keys(END);
    browser.wait_for_text("figcaption", "1 receipt from");
    browser.tab_to_element(".receipts a");
    browser.press_keys(ENTER);
    browser.wait_for_text("h1:focus", "Receipt");
    browser.tab_to_element("#new-title");
    browser.press_keys(&format!("By keyboard{ENTER}"));
    browser.tab_to_element(".outcome a");
    browser.press_keys(ENTER);
    browser.tab_to_element("#note");
    browser.press_keys("Looks fine");
    browser.tab_to_element("#add-note");
    browser.press_keys(ENTER);
    browser.wait_for_text(".notes", "Looks fine");
    assert_eq!(cluster[0].get_json("/v1/cases")["cases"][0]["receipts"], json!([ids[4]]));
    browser.assert_no_errors();
}

#[test]
fn no_page_overflows_horizontally_at_phone_width() {
    let cluster = Cluster::start(2, &[]);
    let browser = Browser::start();
    let long_word = "W".repeat(120);
    append_sample_receipts(&cluster[0], 5);
    let id = cluster[0].append_receipt(&json!({&long_word: long_word, "a": {"b": {"c": [long_word]}}}));
    let case_id = create_case(&cluster[0], &json!({"title": long_word, "note": long_word, "link": [id]}));
    create_case(&cluster[0], &json!({"title": long_word}));
    let assert_no_overflow = |page_name: &str| {
        browser.evaluate_script("document.querySelectorAll('details').forEach((details) => (details.open = true))");
        browser.save_screenshot(&format!("phone-{page_name}"));
        assert_eq!(browser.evaluate_script("innerWidth"), PHONE_WIDTH, "{page_name}");
        assert_eq!(browser.measure_horizontal_overflow(), 0, "{page_name}");
    };
    browser.emulate_display(PHONE_WIDTH, "dark");
    browser.open_url(&cluster[0].url);
    assert_no_overflow("sign-in");
    browser.sign_in(&cluster[0].token);
    let pages = [
        ("search", "search"),
        ("receipt", &format!("receipts/{id}")),
        ("cases", "cases"),
        ("case", &format!("cases/{case_id}")),
        ("cluster", "cluster"),
    ];
    for (page_name, route) in pages {
        browser.load_route(&format!("#/{route}"));
        assert_eq!(browser.get_texts("[role=alert]"), [""; 0], "{page_name}");
        assert_no_overflow(page_name);
    }
    browser.assert_no_errors();
}

#[test]
fn colors_follow_the_preferred_color_scheme() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    let read_red_channel = |property: &str| {
        let script = format!("Number(getComputedStyle(document.body).{property}.match(/\\d+/)[0])");
        browser.evaluate_script(&script).as_u64().unwrap()
    };
    for (scheme, light_property, dark_property) in
        [("light", "backgroundColor", "color"), ("dark", "color", "backgroundColor")]
    {
        browser.emulate_display(DESKTOP_WIDTH, scheme);
        assert!(read_red_channel(light_property) > 200, "{light_property} in the {scheme} scheme");
        assert!(read_red_channel(dark_property) < 50, "{dark_property} in the {scheme} scheme");
    }
}
