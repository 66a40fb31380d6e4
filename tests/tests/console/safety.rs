//! The escaping of untrusted text, and the content security policy.

use std::{ffi::OsStr, fs, path::PathBuf};

use counterfoil_tests::{process::Cluster, wait_until, workspace_root};
use reqwest::Method;
use serde_json::json;

use crate::{browser::Browser, support::create_case};

#[test]
fn untrusted_text_is_escaped_on_every_page() {
    const MARKUP: &str = "<img id=injected src=x onerror=alert(1)>";
    let cluster = Cluster::start(1, &[]);
    let invisible_text = "txt.\u{202e}exe\u{200b}\u{85}";
    let id = cluster[0].append_receipt(
        &json!({MARKUP: MARKUP, "link": "javascript:alert(1)", "name": invisible_text, invisible_text: "\x1b"}),
    );
    let case_id =
        create_case(&cluster[0], &json!({"title": MARKUP, "note": format!("{MARKUP}{invisible_text}"), "link": [id]}));
    let browser = Browser::start_signed_in(&cluster[0]);

    for route in ["#/search".into(), format!("#/receipts/{id}"), format!("#/cases/{case_id}")] {
        browser.load_route(&route);
        let text = &browser.get_texts("main")[0];
        for expected_text in [MARKUP, r"txt.\u202eexe\u200b\u0085", r"\u001b"] {
            assert!(text.contains(expected_text), "{route}: {expected_text} is not in {text}");
        }
        assert!(!text.contains(['\u{202e}', '\u{200b}', '\u{85}', '\x1b']), "{route}");
        assert!(browser.get_texts("#injected, a:not([href^='#/'])").is_empty(), "{route}");
    }
    browser.assert_no_errors();
}

/// Also shows that `Browser::take_errors`, on which the other tests rely, reports a violation.
#[test]
fn content_security_policy_blocks_html_strings_and_inline_styles() {
    let cluster = Cluster::start(1, &[]);
    let browser = Browser::start_signed_in(&cluster[0]);
    browser.assert_no_errors();
    for statement in ["document.body.innerHTML = '<p>'", "trustedTypes.createPolicy('default', {})"] {
        let error_name = browser
            .evaluate_script(&format!("(() => {{ try {{ {statement} }} catch (error) {{ return error.name }} }})()"));
        assert_eq!(error_name, "TypeError", "{statement}");
    }
    browser.evaluate_script("document.body.setAttribute('style', 'display: none')");
    assert_eq!(browser.evaluate_script("getComputedStyle(document.body).display"), "block");
    wait_until("the CSP violation to be logged", || {
        browser.take_errors().iter().any(|error| error.contains("style-src"))
    });
}

#[test]
fn every_asset_is_served_anonymously_with_the_content_security_policy() {
    let cluster = Cluster::start(1, &[]);
    for (route, source_path) in list_assets() {
        let request = cluster[0].build_anonymous_request(Method::GET, &route);
        let response = request.send().unwrap().error_for_status().unwrap();
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'; script-src 'self';"), "{policy}");
        assert!(!policy.contains("unsafe"), "{policy}");
        assert_eq!(response.text().unwrap(), fs::read_to_string(source_path).unwrap(), "{route}");
    }
    assert_eq!(cluster[0].http_get("/console/package.json").status(), 404);
}

/// Returns the route and the source path of each file that the console consists of.
fn list_assets() -> Vec<(String, PathBuf)> {
    let source_directory = workspace_root().join("server/console");
    let mut assets = vec![("/".into(), source_directory.join("index.html"))];
    for subdirectory in ["", "pages", "styles", "views"] {
        for entry in fs::read_dir(source_directory.join(subdirectory)).unwrap() {
            let path = entry.unwrap().path();
            let extension = path.extension().and_then(OsStr::to_str);
            if matches!(extension, Some("js" | "css" | "svg")) && !path.ends_with("eslint.config.js") {
                let route = format!("/console/{}", path.strip_prefix(&source_directory).unwrap().display());
                assets.push((route, path));
            }
        }
    }
    assets
}
