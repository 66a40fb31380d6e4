//! The baseline for queries: psql on a temporary PostgreSQL server at its default settings.

use std::time::Duration;

use counterfoil_testkit::TempPostgres;
use counterfoil_tests::process::CommandOutput;

pub struct PostgresBaseline(TempPostgres);

impl PostgresBaseline {
    /// Returns `None` if PostgreSQL is not installed.
    pub fn start() -> Option<Self> {
        TempPostgres::find_bin_directory()?;
        Some(Self(TempPostgres::start(&[]).expect("start PostgreSQL")))
    }

    /// Runs `statement` with `input` as psql's standard input, and returns the output.
    pub fn run_sql(&self, statement: &str, input: &[u8]) -> String {
        CommandOutput::capture_with_input(self.0.build_psql_command().args(["-c", statement]), input).expect_success()
    }

    /// Runs `statements` on one connection, and returns the duration of each as psql reports it.
    pub fn time_statements(&self, statements: impl Iterator<Item = String>) -> Vec<Duration> {
        let mut script = String::from("\\timing\n");
        script.extend(statements.map(|statement| statement + ";\n"));
        let output = CommandOutput::capture_with_input(&mut self.0.build_psql_command(), script.as_bytes());
        output.expect_success().lines().filter_map(parse_timing_line).collect()
    }
}

/// Parses a line such as `Time: 1.234 ms`.
fn parse_timing_line(line: &str) -> Option<Duration> {
    let milliseconds: f64 = line.strip_prefix("Time: ")?.split(' ').next()?.parse().ok()?;
    Some(Duration::from_secs_f64(milliseconds / 1e3))
}
