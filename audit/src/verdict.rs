//! The outcome of an audit.

use counterfoil_log::audit::AuditReport;

/// The outcome that an [`AuditReport`] amounts to.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub enum Verdict<'a> {
    /// Everything was checked, and nothing is wrong.
    Passed,
    /// Nothing is wrong so far, but something cannot be confirmed yet.
    Unconfirmed {
        /// The first of [`AuditReport::unconfirmed`].
        reason: &'a str,
    },
    /// The evidence is wrong. At least one of the two lists is not empty.
    Failed {
        /// The report's problems.
        problems: &'a [String],
        /// The feeds that have forked, apart from the allowed ones.
        forked_origins: Vec<&'a str>,
    },
}

impl<'a> Verdict<'a> {
    /// Evaluates `report`. A fork of one of the origins in `allowed_forks` is not a failure.
    pub fn from_report(report: &'a AuditReport, allowed_forks: &[String]) -> Self {
        let forked_origins: Vec<_> =
            report.forks.iter().filter(|origin| !allowed_forks.contains(origin)).map(String::as_str).collect();
        if !report.problems.is_empty() || !forked_origins.is_empty() {
            return Self::Failed { problems: &report.problems, forked_origins };
        }
        match report.unconfirmed.first() {
            Some(reason) => Self::Unconfirmed { reason },
            None => Self::Passed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fork_fails_unless_it_is_allowed() {
        let report = AuditReport { forks: ["a".into(), "b".into()].into(), ..AuditReport::default() };
        let expected = Verdict::Failed { problems: &[], forked_origins: vec!["b"] };
        assert_eq!(Verdict::from_report(&report, &["a".into()]), expected);
        assert_eq!(Verdict::from_report(&report, &["a".into(), "b".into()]), Verdict::Passed);
    }

    #[test]
    fn problem_takes_precedence_over_an_unconfirmed_feed() {
        let mut report = AuditReport { unconfirmed: vec!["stale".into()], ..AuditReport::default() };
        assert_eq!(Verdict::from_report(&report, &[]), Verdict::Unconfirmed { reason: "stale" });
        report.problems.push("altered".into());
        assert!(matches!(Verdict::from_report(&report, &[]), Verdict::Failed { problems: [_], .. }));
    }
}
