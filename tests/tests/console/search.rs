//! The search page.

use std::fs;

use counterfoil_tests::process::Cluster;
use serde_json::json;

use crate::{
    browser::{Browser, ENTER},
    support::{abbreviate_hash, append_sample_receipts},
};

#[test]
fn search_state_is_stored_in_the_url() {
    let cluster = Cluster::start(1, &[]);
    let ids = append_sample_receipts(&cluster[0], 30);
    let browser = Browser::start_signed_in(&cluster[0]);
    assert_eq!(browser.get_texts("#total"), ["30 receipts"]);
    assert_eq!(browser.get_texts(".receipts a")[0], abbreviate_hash(&ids[29]), "the default order is newest first");

    let query = r#"actor=agent-7 n>=21 note^="refund order" refund"#;
    browser.fill_input("#query", query);
    browser.click_element("#order [value=oldest]");
    browser.fill_input("#from", &format!("24h{ENTER}"));
    browser.wait_for_text("#total", "3 receipts");
    let filters = "where=actor%3Dagent-7&where=n%3E%3D21&where=note%5E%3Drefund+order&text=refund";
    assert_eq!(browser.evaluate_script("location.hash"), format!("#/search?{filters}&from=24h&order=oldest"));

    browser.reload_page();
    assert_eq!(browser.evaluate_script("document.querySelector('#query').value"), query);
    assert_eq!(browser.get_texts(".receipts a"), [21, 24, 27].map(|index| abbreviate_hash(&ids[index])));
    browser.navigate_back();
    browser.wait_for_text("#total", "30 receipts");
    browser.assert_no_errors();
}

#[test]
fn pagination_and_row_exports_use_pinned_heads_and_a_bundle_uses_the_latest() {
    let cluster = Cluster::start(1, &[]);
    let ids = append_sample_receipts(&cluster[0], 70);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.load_route("#/search?from=24h&order=oldest");
    assert_eq!(browser.get_texts(".receipts a").len(), 50);

    let later_id = cluster[0].append_receipt(&json!({"later": true}));
    browser.click_element("#more");
    browser.wait_until_idle();
    assert_eq!(browser.get_texts(".receipts a"), ids.iter().map(|id| abbreviate_hash(id)).collect::<Vec<_>>());
    assert!(browser.get_texts("#more").is_empty());

    for format in ["csv", "jsonl"] {
        browser.click_element(&format!("[value={format}]"));
        let export = fs::read_to_string(browser.wait_for_download(format)).unwrap();
        assert!(ids.iter().all(|id| export.contains(id)), "{export}");
        assert!(!export.contains(&later_id), "{export}");
        browser.wait_until_idle();
    }
    browser.click_element("[value=bundle]");
    let bundle_path = browser.wait_for_download("bundle");
    cluster
        .run_offline(["verify", bundle_path.to_str().unwrap()])
        .assert_exit_code(0)
        .assert_output_contains("71 receipts");
    browser.assert_no_errors();
}

/// Calls the view function directly, because a real feed takes minutes to become stale.
#[test]
fn only_recently_confirmed_heads_are_labelled_current() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    let render_coverage = |stale_seconds: Option<u64>, missing_replicas: &[&str]| {
        let head = json!({"origin": "feed", "size": 1, "cosigned_size": 1, "stale_seconds": stale_seconds});
        let coverage = json!({"heads": [head], "missing_replicas": missing_replicas});
        let element_promise =
            format!("import('./console/views/coverage.js').then((view) => view.renderCoverage({coverage}))");
        browser.evaluate_script(&format!(
            "{element_promise}.then((element) => element.querySelector('.notice, .badge').textContent)"
        ))
    };
    assert_eq!(render_coverage(Some(5), &[]), "Current");
    assert_eq!(render_coverage(Some(600), &[]), "1 feed stale");
    assert_eq!(render_coverage(None, &[]), "1 feed stale");
    assert_eq!(
        render_coverage(Some(5), &["replica-2"]),
        "This answer may be incomplete: no feed has come from replica-2."
    );
}

#[test]
fn timeline_bar_narrows_the_search_to_its_time_range() {
    let cluster = Cluster::start(1, &[]);
    append_sample_receipts(&cluster[0], 12);
    let browser = Browser::start_signed_in(&cluster[0]);
    let label = browser.evaluate_script("document.querySelector('.plot a').ariaLabel");
    assert!(label.as_str().unwrap().starts_with("12 receipts from 2"), "{label}");
    browser.click_element(".plot a");
    browser.reload_page();
    assert_eq!(browser.evaluate_script("/^#.search.from=.+&to=.+/.test(location.hash)"), true);
    assert_eq!(browser.get_texts("#total"), ["12 receipts"]);
    browser.assert_no_errors();
}

#[test]
fn empty_rejected_and_unreachable_searches_show_a_notice() {
    let mut cluster = Cluster::start(1, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.wait_for_text(".empty", "No receipts yet");
    append_sample_receipts(&cluster[0], 3);
    browser.load_route("#/search?where=actor%3Dnobody");
    browser.wait_for_text(".empty", "No receipts match");
    browser.wait_for_text(".coverage summary", "in 1 feed");
    browser.save_screenshot("search-empty");

    for invalid_query in ["from=soon", "wirter=admin"] {
        let problem: serde_json::Value = cluster[0].http_get(&format!("/v1/receipts?{invalid_query}")).json().unwrap();
        browser.load_route(&format!("#/search?{invalid_query}"));
        browser.wait_for_text("[role=alert]", problem["detail"].as_str().unwrap());
    }
    browser.save_screenshot("search-refused");

    cluster.replicas[0].kill();
    browser.click_element("#search");
    browser.wait_for_text("[role=alert]", "cannot be reached");
    cluster.replicas[0].restart();
    browser.click_element("[role=alert] button");
    browser.wait_for_text("#total", "3 receipts");
    browser.assert_no_errors();
}
