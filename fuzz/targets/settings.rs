//! The TOML files: the signer's register, and the broker's configuration and rules.
#![no_main]

use std::{num::NonZeroU32, path::Path};

use counterfoil_broker::{config::Config, rules::Rules};
use counterfoil_fuzz::{
    corpus::{read_doc_examples, write_seeds},
    samples::derive_key,
};
use counterfoil_shard::signer::{Budget, REGISTER_TEMPLATE, Register};

const TARGET_NAME: &str = "settings";

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    if text.contains('=') {
        fuzz_file(&text);
    } else {
        fuzz_value(&text);
    }
});

/// Parses `text` as the broker's files, which have a `version` key, or else as a register.
fn fuzz_file(text: &str) {
    if !text.contains("version") {
        let _ = text.parse::<Register>();
        return;
    }
    if let Ok(rules) = Rules::parse(text) {
        let _ = rules.find_rules_matching_no_agent(&["agent"]);
    }
    let _ = Config::load(Path::new("broker.toml"), &|_| Ok(text.into()));
}

/// Parses `text` as a budget, a duration and a size. Most mutations of a whole file only break its TOML syntax, and so
/// do not reach these parsers.
fn fuzz_value(text: &str) {
    if let Ok(budget) = Budget::try_from(text.to_string()) {
        let _ = budget.divide_by(NonZeroU32::MAX);
    }
    fuzz_file(&format!("format = 'counterfoil/register/v1'\nsigner.hold = '{text}'"));
    fuzz_file(&format!("version = 1\napproval_timeout = '{text}'"));
    fuzz_file(&format!("version = 1\nscopes.a.b.max_result = '{text}'"));
}

fn seed_corpus() {
    // The examples in the docs abbreviate their keys.
    let key = derive_key("ci").verifier().to_string();
    let broker_files = read_doc_examples("broker.md", "toml");
    write_seeds(TARGET_NAME, broker_files.iter().map(|file| file.replace("alice+…", &key)));
    let register_tables = read_doc_examples("signer.md", "toml").pop().unwrap().replace("ci+1a2b3c4d+A…", &key);
    write_seeds(TARGET_NAME, [format!("{REGISTER_TEMPLATE}{register_tables}")]);
    write_seeds(TARGET_NAME, ["100/s", "1h 30min", "1.5MiB", "18446744073709551615s 1000ms"]);
}
