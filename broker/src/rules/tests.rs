use super::*;
use crate::request::{LeaseAction, SqlAction};

fn parse_rules(rules: &str) -> Result<Rules, RulesError> {
    Rules::parse(&format!("version = 1\nscopes.shop.orders.role = 'clerk'\nrules = [{rules}]"))
}

fn evaluate_statement(rules: &Rules, agent: &str, statement: &str) -> Verdict {
    let sql =
        SqlAction { database: "shop".into(), scope: "orders".into(), statement: statement.into(), params: vec![] };
    rules.evaluate_request(&Request::new(agent, Action::Sql(sql), None)).verdict
}

#[test]
fn the_first_matching_rule_decides_and_the_default_is_to_deny() {
    let rules =
        parse_rules("{action = 'deny', sql = '*', verbs = ['delete']}, {action = 'allow', sql = '*', agent = 'a-*'}")
            .unwrap();
    assert_eq!(evaluate_statement(&rules, "a-1", "SELECT 1"), Verdict::Allow);
    assert_eq!(evaluate_statement(&rules, "a-1", "/* note */ Delete FROM orders"), Verdict::Deny);
    assert_eq!(evaluate_statement(&rules, "b-1", "SELECT 1"), Verdict::Deny);
    assert_eq!(rules.find_rules_matching_no_agent(&["b-1"]), [2]);
}

#[test]
fn letter_case_can_only_make_a_verdict_stricter() {
    let rules = parse_rules("{action = 'deny', sql = '*', agent = 'Bot'}, {action = 'allow', sql = '*'}").unwrap();
    assert_eq!(evaluate_statement(&rules, "bot", "SELECT 1"), Verdict::Deny);
    let rules = parse_rules("{action = 'allow', sql = '*', agent = 'Bot'}").unwrap();
    assert_eq!(evaluate_statement(&rules, "bot", "SELECT 1"), Verdict::Deny);
}

#[test]
fn no_rule_allows_transaction_control_or_a_lease_over_the_limit() {
    let rules = parse_rules("{action = 'allow', sql = '*'}, {action = 'allow', lease = '*'}").unwrap();
    assert_eq!(evaluate_statement(&rules, "a", "COMMIT"), Verdict::Deny);
    for (seconds, expected) in [(0, Verdict::Deny), (600, Verdict::Allow), (601, Verdict::Deny)] {
        let lease = LeaseAction { database: "shop".into(), scope: "orders".into(), seconds };
        assert_eq!(rules.evaluate_request(&Request::new("a", Action::Lease(lease), None)).verdict, expected);
    }
}

#[test]
fn defective_rules_are_rejected() {
    let cases = [
        ("{action = 'deny'}", RuleDefect::TargetCount),
        ("{action = 'deny', lease = '*', verbs = ['select']}", RuleDefect::StatementFilterWithoutSql),
        ("{action = 'deny', sql = '*', statements = []}", RuleDefect::EmptyList),
        ("{action = 'deny', sql = '*', verbs = ['a b']}", RuleDefect::InvalidVerb { verb: "a b".into() }),
        ("{action = 'deny', sql = 'shop'}", RuleDefect::NoMatchingScope { pattern: "shop".into() }),
        ("{action = 'deny', tool = 'send'}", RuleDefect::InvalidToolPattern { pattern: "send".into() }),
        ("{action = 'deny', tool = 'a/b '}", RuleDefect::SurroundingWhitespace { pattern: "a/b ".into() }),
        (
            "{action = 'deny', sql = '*', statements = ['TABLE a']}, {action = 'allow', sql = '*'}",
            RuleDefect::BypassedByLaterRule,
        ),
        ("{action = 'ask', sql = '*'}", RuleDefect::NoApprovers),
    ];
    for (rules, expected) in cases {
        let Err(RulesError::Rule { number: 1, source }) = parse_rules(rules) else { panic!("not rejected: {rules}") };
        assert_eq!(source, expected);
    }
}

#[test]
fn a_later_rule_for_another_agent_is_not_a_bypass() {
    let denial = "{action = 'deny', sql = '*', agent = 'a', statements = ['TABLE a']}";
    assert!(parse_rules(&format!("{denial}, {{action = 'allow', sql = '*', agent = 'b'}}")).is_ok());
}

#[test]
fn the_digest_ignores_the_style_of_line_endings() {
    assert_eq!(Rules::parse("version = 1\r\n").unwrap().digest, Hash::digest("version = 1\n"));
}
