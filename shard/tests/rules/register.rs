//! Parsing and validating a register.

use std::assert_matches;

use counterfoil_shard::signer::{REGISTER_TEMPLATE, Register, RegisterError, RegisterParseError};

use crate::{SIGNER_DOCS, fixture::derive_public_key};

const FORMAT_LINE: &str = "format = \"counterfoil/register/v1\"\n";

/// Asserts that [`FORMAT_LINE`] followed by `$lines` fails on line `$line`, with a cause that matches `$pattern`.
macro_rules! assert_invalid {
    ($lines:expr, $line:literal, $pattern:pat) => {
        let error = format!("{FORMAT_LINE}{}", $lines).parse::<Register>().unwrap_err();
        assert_matches!(error, RegisterParseError { line: $line, cause: $pattern });
    };
}

fn format_purpose_table(kind: &str, lines: &str) -> String {
    format!("[purpose.a]\nkind = \"{kind}\"\n{lines}\n")
}

/// Formats a requester table that has the key `agent`.
fn format_requester_table(name: &str, purposes: &[&str]) -> String {
    format!("[requester.{name}]\nkey = \"{}\"\npurposes = {purposes:?}\n", derive_public_key("agent"))
}

#[test]
fn template_lists_defaults_and_appears_in_docs() {
    let minimal: Register = format!("{FORMAT_LINE}purpose.capability.kind = \"capability\"").parse().unwrap();
    let template: Register = REGISTER_TEMPLATE.parse().unwrap();
    assert_eq!(template, Register { text: REGISTER_TEMPLATE.into(), ..minimal });
    assert!(SIGNER_DOCS.contains(REGISTER_TEMPLATE));
}

#[test]
fn syntax_errors_and_invalid_values_report_their_line() {
    assert_invalid!("[signer\n", 2, RegisterError::Toml { .. });
    assert_invalid!(format!("a = {}", "[".repeat(20_000)), 2, RegisterError::Toml { .. });
    assert_invalid!("[signer]\nbudget = \"fast\"", 3, RegisterError::Toml { .. });
    assert_invalid!("[signer]\n\nhold = \"24\"", 4, RegisterError::Toml { .. });
    assert_invalid!("[signer]\nbugdet = \"1/s\"", 3, RegisterError::Toml { .. });
    assert_invalid!("[probation]\none_in = 0", 3, RegisterError::Toml { .. });
    assert_invalid!(format_purpose_table("anything", ""), 3, RegisterError::Toml { .. });
    assert_invalid!(format_requester_table("agent", &[]).replace('+', "-"), 3, RegisterError::Toml { .. });
}

#[test]
fn oversized_text_and_unknown_format_are_rejected() {
    assert_invalid!(format!("# {}", "x".repeat(70_000)), 2, RegisterError::TooLarge { .. });
    assert_invalid!(format!("# {}", "\\".repeat(20_000)), 2, RegisterError::TooManyEscapes);
    let error = "format = \"counterfoil/register/v2\"".parse::<Register>().unwrap_err();
    assert_matches!(error, RegisterParseError { line: 1, cause: RegisterError::UnsupportedFormat { .. } });
}

#[test]
fn out_of_range_limits_are_rejected() {
    assert_invalid!("[signer]\nfresh = \"1h\"", 2, RegisterError::FreshnessWindowTooLong { .. });
    assert_invalid!("[signer]\ninbox = 0", 2, RegisterError::InvalidInboxCapacity { capacity: 0 });
    assert_invalid!("\n[lockout]\nfirst = \"2h\"", 3, RegisterError::InitialLockoutTooLong { .. });
    assert_invalid!("[lockout]\nstrikes = 0", 2, RegisterError::ZeroViolationLimit);
}

#[test]
fn invalid_purposes_are_rejected() {
    assert_invalid!("[purpose.\"a b\"]\nkind = \"mac\"", 2, RegisterError::InvalidName(_));
    assert_invalid!(format_purpose_table("mac", "go = \"False\""), 2, RegisterError::NegativeApproval { .. });
    let table = format_purpose_table("mac", "destination_hold = \"24h\"");
    assert_invalid!(table, 2, RegisterError::DestinationHoldTooLong { .. });
    assert_invalid!(format_purpose_table("capability", "max_ttl = \"25h\""), 2, RegisterError::MaxTtlTooLong { .. });
    assert_invalid!(format_purpose_table("capability", "key = \"kms:a\""), 2, RegisterError::CapabilityWithKey { .. });
    assert_invalid!(format_purpose_table("checkpoint", "key = \"kms:a\""), 2, RegisterError::CheckpointWithKms { .. });
    assert_invalid!(format_purpose_table("checkpoint", ""), 2, RegisterError::MissingOrigin { .. });
    assert_invalid!(format_purpose_table("mac", "origin = \"example.com\""), 2, RegisterError::UnexpectedOrigin { .. });
    let table = format_purpose_table("checkpoint", "origin = \"counterfoil/shard:main/0\"");
    assert_invalid!(table, 2, RegisterError::InvalidOrigin { .. });
    let tables = ["a", "b"].map(|name| format!("[purpose.{name}]\nkind = \"digest\"\nkey = \"pkcs11:one\"\n"));
    assert_invalid!(tables.concat(), 5, RegisterError::SharedPurposeKey { .. });
}

#[test]
fn invalid_requesters_are_rejected() {
    assert_invalid!(format_requester_table("agent", &["missing"]), 2, RegisterError::UnknownPurpose { .. });
    assert_invalid!(format_requester_table("bot", &[]), 2, RegisterError::RequesterKeyMismatch { .. });
}
