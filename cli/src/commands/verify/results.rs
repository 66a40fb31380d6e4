//! Collecting the outcome of each check, and reporting them as text, JSON and JUnit XML.

use std::{fmt::Display, fs, path::Path};

use counterfoil_verify::text::escape_unprintable;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use serde_json::{Value, json};

use super::finding::Finding;
use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    output,
};

/// The outcomes of one run of `verify`, in order.
pub struct Results {
    is_json: bool,
    checks: Vec<Check>,
}

struct Check {
    /// The file's path, followed by the receipt's id if the file may hold several.
    name: String,
    /// The finding's JSON, or an error whose message starts with `name`.
    outcome: CliResult<Value>,
}

impl Results {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, checks: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.checks.is_empty()
    }

    /// Records an outcome. Without `--json`, a success is printed at once. It fails only if printing does.
    pub fn record(&mut self, name: impl Display, outcome: CliResult<Finding>) -> CliResult {
        let name = name.to_string();
        if let Ok(finding) = &outcome
            && !self.is_json
        {
            output::print_line(format_args!("Verified {name}"))?;
            for line in &finding.lines {
                output::print_line(format_args!("  {line}"))?;
            }
        }
        let outcome = outcome.map(|finding| finding.json).map_err(|error| add_name_once(error, &name));
        self.checks.push(Check { name, outcome });
        Ok(())
    }

    pub fn write_junit(&self, path: &Path) -> CliResult {
        let mut suite = TestSuite::new("counterfoil verify");
        suite.add_test_cases(self.checks.iter().map(Check::to_test_case));
        let xml = Report::new("counterfoil").add_test_suite(suite).to_string().map_err(CliError::usage)?;
        fs::write(path, xml).context(path.display())
    }

    /// Prints the JSON report or the failures. If any check failed, returns an error with the lowest exit status.
    pub fn print_summary(&self) -> CliResult {
        let report = json!({"ok": true, "results": Vec::from_iter(self.checks.iter().map(Check::to_json))});
        let errors: Vec<_> = self.checks.iter().filter_map(|check| check.outcome.as_ref().err()).collect();
        let Some(&most_severe) = errors.iter().min_by_key(|error| error.exit_kind()) else {
            return if self.is_json { output::print_json(&report) } else { Ok(()) };
        };
        if self.checks.len() == 1 {
            return Err(most_severe.clone().with_details(report));
        }
        if !self.is_json {
            for error in &errors {
                output::print_line(format_args!("FAILED {error}"))?;
            }
        }
        let message = format!("{} of {} did not verify", errors.len(), self.checks.len());
        Err(CliError::new(most_severe.exit_kind(), message).with_details(report))
    }
}

impl Check {
    fn to_json(&self) -> Value {
        let mut json = self.outcome.as_ref().map_or_else(CliError::to_json, Value::clone);
        json["ok"] = self.outcome.is_ok().into();
        json["file"] = self.name.as_str().into();
        json
    }

    fn to_test_case(&self) -> TestCase {
        let status = match &self.outcome {
            Ok(_) => TestCaseStatus::success(),
            Err(error) => {
                let mut status = TestCaseStatus::non_success(match error.exit_kind() {
                    ExitKind::VerificationFailed => NonSuccessKind::Failure,
                    _ => NonSuccessKind::Error,
                });
                status.set_message(&*escape_unprintable(&error.to_string()));
                status
            }
        };
        TestCase::new(&*escape_unprintable(&self.name), status)
    }
}

/// Prefixes `error` with `name`, unless it has that prefix from reading the file.
fn add_name_once(error: CliError, name: &str) -> CliError {
    match &error {
        CliError::Context { subject, .. } if subject == name => error,
        _ => error.context(name),
    }
}
