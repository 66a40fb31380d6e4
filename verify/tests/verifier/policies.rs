//! Policy files, and how a quorum is counted.

use counterfoil_verify::{
    Error, ErrorKind, Head, Policy, Result, SignedCheckpoint, VerifiedCheckpoint,
    error::{KeyError, ParseError, PolicyLineError},
    note::Signature,
};
use proptest::prelude::*;

use crate::{
    assert_fails, build_proptest_config,
    fixture::{NOW_SECONDS, derive_key, derive_key_from_secret},
};

const WITNESS_NAMES: [&str; 4] = ["a", "b", "c", "d"];
const TWO_OF_THREE: &str = "group g 2 a b c\nquorum g\n";

fn build_witness_line(name: &str) -> String {
    format!("witness {name} {}\n", derive_key(name).cosignature_verifier())
}

/// Parses a policy that lists the log `log` and the four witnesses, and continues with `more_lines` at line 6.
fn parse_policy(more_lines: &str) -> Result<Policy> {
    let witness_lines = WITNESS_NAMES.map(build_witness_line).concat();
    format!("log {}\n{witness_lines}{more_lines}", derive_key("log").verifier()).parse()
}

#[track_caller]
fn assert_line_error(more_lines: &str, line_number: usize, cause: PolicyLineError) {
    assert_eq!(parse_policy(more_lines), Err(ParseError::PolicyLine { line_number, cause }.into()));
}

fn build_checkpoint_text() -> String {
    Head::empty().to_checkpoint_text("log")
}

fn cosign_checkpoint(witness_name: &str) -> Signature {
    derive_key(witness_name).cosign(&build_checkpoint_text(), NOW_SECONDS)
}

fn verify_signatures(more_lines: &str, signatures: Vec<Signature>) -> Result<VerifiedCheckpoint> {
    let checkpoint = SignedCheckpoint::new("log", Head::empty(), signatures);
    parse_policy(more_lines)?.verify_checkpoint(&checkpoint.to_string().parse()?)
}

/// Verifies a checkpoint that has `cosignatures` and the log's signature.
fn verify_cosignatures(
    more_lines: &str,
    cosignatures: impl IntoIterator<Item = Signature>,
) -> Result<VerifiedCheckpoint> {
    let log_signature = derive_key("log").sign(&build_checkpoint_text());
    verify_signatures(more_lines, cosignatures.into_iter().chain([log_signature]).collect())
}

proptest! {
    #![proptest_config(build_proptest_config(48))]

    #[test]
    fn unknown_signatures_in_any_order_are_ignored(order in Just(Vec::from_iter(0..7usize)).prop_shuffle()) {
        let text = build_checkpoint_text();
        let signatures = [
            derive_key("log").sign(&text),
            cosign_checkpoint("a"),
            cosign_checkpoint("c"),
            cosign_checkpoint("unknown"),
            derive_key_from_secret("a", "impostor witness").cosign(&text, NOW_SECONDS),
            derive_key_from_secret("log", "impostor log").sign("another text\n"),
            Signature { name: "ml-dsa".into(), key_id: [1; 4], bytes: vec![7; 2428] },
        ];
        let verify_without = |omitted_index| {
            let indexes = order.iter().filter(|index| Some(**index) != omitted_index);
            verify_signatures(TWO_OF_THREE, indexes.map(|index| signatures[*index].clone()).collect())
        };
        let cosigners = verify_without(None).unwrap().cosigners;
        prop_assert_eq!(Vec::from_iter(cosigners.iter().map(|cosigner| cosigner.name.as_str())), ["a", "c"]);
        assert_fails!(verify_without(Some(1)), Error::NoQuorum { .. });
        assert_fails!(verify_without(Some(0)), Error::Unsigned(_));
    }
}

#[test]
fn witness_is_never_counted_twice() {
    let key = derive_key("a");
    let text = build_checkpoint_text();
    let repeated =
        [cosign_checkpoint("a"), cosign_checkpoint("a"), key.cosign(&text, NOW_SECONDS + 1), key.sign(&text)];
    assert_fails!(verify_cosignatures(TWO_OF_THREE, repeated), Error::NoQuorum { cosigners, .. } if cosigners == ["a"]);

    // A policy that would count a witness twice does not parse.
    assert_line_error("group g 2 a a\nquorum g\n", 6, PolicyLineError::AlreadyGrouped("a".into()));
    assert_line_error(
        "group x any a\ngroup y any a\ngroup g all x y\nquorum g\n",
        7,
        PolicyLineError::AlreadyGrouped("a".into()),
    );
    let alias = derive_key_from_secret("alias", "a");
    for vkey in [&alias.cosignature_verifier(), alias.verifier()] {
        assert_line_error(
            &format!("witness alias {vkey}\nquorum a\n"),
            6,
            PolicyLineError::DuplicateWitness(vkey.label()),
        );
    }
}

#[test]
fn invalid_signature_of_a_listed_witness_fails_a_checkpoint_that_has_its_quorum() {
    let invalid = derive_key("c").cosign("another text\n", NOW_SECONDS);
    let cosignatures = [cosign_checkpoint("a"), cosign_checkpoint("b"), invalid];
    assert_fails!(verify_cosignatures(TWO_OF_THREE, cosignatures), Error::BadSignature(_));
}

#[test]
fn cosignature_timestamp_is_signed_and_below_two_to_the_63() {
    let cosign_at = |seconds| derive_key("a").cosign(&build_checkpoint_text(), seconds);
    let mut altered = cosign_at(NOW_SECONDS);
    altered.bytes[7] ^= 1;
    assert_fails!(verify_cosignatures("quorum a\n", [altered]), Error::BadSignature(_));
    assert_fails!(verify_cosignatures("quorum a\n", [cosign_at(1 << 63)]), Error::BadSignature(_));
    let renewed = verify_cosignatures("quorum a\n", [cosign_at(NOW_SECONDS + 5), cosign_at(NOW_SECONDS)]).unwrap();
    assert_eq!(renewed.cosigners[0].time.unwrap().as_seconds(), NOW_SECONDS + 5);
}

#[test]
fn nested_groups_are_met_only_as_written() {
    let group_lines = "group left any a b\ngroup right all c d\ngroup both 2 left right\nquorum both\n";
    for witness_mask in 0..16 {
        let cosigner_indexes = (0..WITNESS_NAMES.len()).filter(|index| witness_mask >> index & 1 == 1);
        let result =
            verify_cosignatures(group_lines, cosigner_indexes.map(|index| cosign_checkpoint(WITNESS_NAMES[index])));
        let is_met = witness_mask & 0b0011 != 0 && witness_mask & 0b1100 == 0b1100;
        assert_eq!(result.err().map(|error| error.kind()), (!is_met).then_some(ErrorKind::Incomplete));
    }
    let policy = parse_policy(group_lines).unwrap();
    assert_eq!(policy.describe_quorum(), "2 of (1 of (a, b), 2 of (c, d))");
    assert_eq!(policy.min_cosigner_count(), 3);
}

#[test]
fn malformed_policy_is_rejected_with_its_line_number() {
    assert_eq!(parse_policy(""), Err(ParseError::MissingQuorum.into()));
    assert_line_error("quorum a\nquorum b\n", 7, PolicyLineError::DuplicateQuorum);
    assert_line_error("quorum g\ngroup g any a\n", 6, PolicyLineError::UndefinedName("g".into()));
    assert_line_error("group g 0 a\n", 6, PolicyLineError::InvalidThreshold(1));
    assert_line_error("group g 3 a b\n", 6, PolicyLineError::InvalidThreshold(2));
    assert_line_error("group g all\n", 6, PolicyLineError::InvalidThreshold(0));
    assert_line_error("group a any b\n", 6, PolicyLineError::NameTaken("a".into()));
    assert_line_error("group none any b\n", 6, PolicyLineError::NameTaken("none".into()));
    assert_line_error("quorum a # comment\n", 6, PolicyLineError::InvalidSyntax);
    assert_line_error("quorum a\x1b\n", 6, PolicyLineError::ControlCharacter);
    assert_line_error("# looks like two lines\rquorum a\nquorum none\n", 6, PolicyLineError::LoneCarriageReturn);
    let alias = derive_key_from_secret("alias", "log").verifier().clone();
    assert_line_error(&format!("log {alias}\n"), 6, PolicyLineError::DuplicateLog(alias.label()));
    let renamed_vkey = derive_key("x").verifier().to_string().replacen('x', "y", 1);
    assert_line_error(&format!("log {renamed_vkey}\n"), 6, PolicyLineError::InvalidKey(KeyError::IdMismatch));
}

#[test]
fn fingerprint_depends_on_meaning_but_not_on_layout_or_comments() {
    let policy = parse_policy(TWO_OF_THREE).unwrap();
    let spaced_text = policy.to_string().replace(' ', " \t").replace('\n', " \r\n\r\n");
    let reformatted: Policy = format!("\u{feff}# Production\r\n# owner Alice\r\n{spaced_text}").parse().unwrap();
    assert_eq!(reformatted.fingerprint(), policy.fingerprint());
    let with_owner = format!("{TWO_OF_THREE}# owner {}\n", derive_key("owner").verifier());
    for more_lines in ["group g 1 a b c\nquorum g\n", &with_owner] {
        assert_ne!(parse_policy(more_lines).unwrap().fingerprint(), policy.fingerprint());
    }
}

#[test]
fn comment_that_resembles_an_owner_record_line_does_not_replace_the_real_one() {
    let pinned = format!("{TWO_OF_THREE}# owner-record {}\n", "ab".repeat(32));
    assert_eq!(parse_policy(&format!("{pinned}# owner-record above\n")), parse_policy(&pinned));
    assert_line_error(
        &format!("{pinned}# owner-record {}\n", "cd".repeat(32)),
        9,
        PolicyLineError::DuplicateOwnerRecord,
    );
}

#[test]
fn policy_holds_32_logs_witnesses_and_groups() {
    let build_lines = |index| {
        let log_key = derive_key(&format!("log{index}"));
        format!("log {}\n{}group g{index} any w{index}\n", log_key.verifier(), build_witness_line(&format!("w{index}")))
    };
    let policy: Policy = ((0..32).map(build_lines).collect::<String>() + "quorum g31\n").parse().unwrap();
    assert_eq!(policy.logs().len(), 32);
    assert_eq!(policy.witnesses().len(), 32);
}
