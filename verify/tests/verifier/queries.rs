//! Query filters: their syntax, their normalized form, and what they match.

use counterfoil_verify::{Error, Result, error::QueryError, leaf::Time, query::Query, receipt};

/// 2027-01-15T08:00:00Z.
const NOW: Time = Time(1_800_000_000_000);

pub fn build_query(filters: &[(&str, &str)]) -> Result<Query> {
    let mut query = Query::default();
    for (name, value) in filters {
        query.add_filter(name, value, NOW)?;
    }
    Ok(query)
}

#[test]
fn conditions_match_by_text_number_and_time() {
    let body = r#"{"actor":"Agent-7","amount":1.50,"due":"2027-01-14T12:00:00Z","a=b":"\u0078"}"#;
    let cases = [
        ("actor=Agent-7", true),
        ("actor=agent-7", false),
        ("actor^=Agent", true),
        ("actor^=gent", false),
        ("amount=15e-1", true),
        ("amount>=1.5", true),
        ("amount>1.5", false),
        ("amount<=1.5", true),
        ("amount<1.5", false),
        ("due<=2027-01-14", true),
        ("due>=2027-01-14", true),
        ("due>2027-01-14", false),
        ("due<2027-01-14", false),
        ("due>24h", true),
        ("due>1h", false),
        (r"a\=b=x", true),
    ];
    for (condition, expected) in cases {
        let query = build_query(&[("where", condition)]).unwrap();
        assert_eq!(query.matches_body(body.as_bytes()), expected, "{condition}");
        assert_eq!(Query::try_from(query.to_parameters()), Ok(query));
    }
    assert!(build_query(&[("text", "GENT")]).unwrap().matches_body(body.as_bytes()));
}

#[test]
fn anchor_selects_referenced_and_referring_receipts() {
    let build_referrer = |body: &str| format!(r#"{{"refs":["{}"]}}"#, receipt::id(body.as_bytes()).unwrap());
    let parent = "{}";
    let anchor = build_referrer(parent);
    let child = build_referrer(&anchor);
    let anchor_id = receipt::id(anchor.as_bytes()).unwrap().to_string();
    for (filter_name, matches_child) in [("refs_of", false), ("related", true)] {
        let mut query = build_query(&[(filter_name, &anchor_id)]).unwrap();
        assert!(matches!(query.resolve_anchor(child.as_bytes()), Err(Error::OtherReceipt { .. })));
        query.resolve_anchor(anchor.as_bytes()).unwrap();
        assert!(query.matches_body(parent.as_bytes()));
        assert!(!query.matches_body(anchor.as_bytes()));
        assert_eq!(query.matches_body(child.as_bytes()), matches_child);
    }
}

#[test]
fn malformed_filters_are_rejected_with_their_cause() {
    let cases: [(&[(&str, &str)], QueryError); _] = [
        (&[("where", "actor")], QueryError::MissingOperator("actor".into())),
        (&[("where", "=x")], QueryError::MissingPath("=x".into())),
        (&[("where", "actor =x")], QueryError::SpaceBeforeOperator("actor =x".into())),
        (&[("where", "actor!=x")], QueryError::UnknownOperator),
        (&[("kind", "token")], QueryError::UnknownKind("token".into())),
        (&[("from", "3M")], QueryError::InvalidTime("3M".into())),
        (&[("from", "2027-01-02T03:04:05")], QueryError::MissingTimeZone("2027-01-02T03:04:05".into())),
        (&[("from", "1h"), ("to", "2h")], QueryError::ReversedTimeRange),
        (&[("writer", "a"), ("writer", "b")], QueryError::RepeatedParameter("writer")),
        (&[("text", "x"); 17], QueryError::TooManyFilters),
    ];
    for (filters, expected) in cases {
        assert_eq!(build_query(filters), Err(expected.into()));
    }
}

#[test]
fn filter_that_a_bundle_could_not_carry_is_rejected() {
    let longer_in_lower_case = "İ".repeat(4000);
    assert_eq!(build_query(&[("text", &longer_in_lower_case)]), Err(QueryError::InvalidTextLength.into()));
    let longer_when_escaped = format!("{}a=1", "!".repeat(8000));
    for condition in [&longer_when_escaped, "at>0000-01-01T00:00:00+01:00"] {
        assert_eq!(build_query(&[("where", condition)]), Err(QueryError::ConditionNotRepresentable.into()));
    }
}
