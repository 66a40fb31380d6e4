//! Runs statements under leased roles while the broker is killed at random times, and checks the log afterwards.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{
    agent::{AgentConnection, build_sql_call},
    fixture::{BrokerFixture, expect_str},
};
use crate::{wait_for, wait_until};

const CLIENT_COUNT: usize = 4;
/// Bounds the load, so that it ends even if no statement commits.
const MAX_CALLS_PER_LEASE: usize = 10;
/// A random delay up to this long precedes each kill, so that kills hit different steps of a request.
const MAX_KILL_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Progress {
    sent_count: AtomicUsize,
    committed_count: AtomicUsize,
}

/// Commits `lease_count` statements, each under its own leased role, and kills the broker after `commits_per_kill`
/// commits on average. Asserts that the log matches the table and that no lease remains. Returns the number of kills.
pub fn run_crash_loop(fixture: &BrokerFixture, lease_count: usize, commits_per_kill: usize) -> usize {
    let progress = Progress::default();
    let socket_path = fixture.path("a.sock");
    let mut kill_count = 0;
    let mut broker = fixture.start_broker("a");
    broker = thread::scope(|scope| {
        let spawn_client = |_| scope.spawn(|| run_client(&socket_path, &progress, lease_count));
        let clients: Vec<_> = (0..CLIENT_COUNT).map(spawn_client).collect();
        let is_finished = || clients.iter().all(|client| client.is_finished());
        while !is_finished() {
            let kill_threshold = progress.committed_count.load(Relaxed) + rand::random_range(1..2 * commits_per_kill);
            wait_until("more commits", || progress.committed_count.load(Relaxed) >= kill_threshold || is_finished());
            thread::sleep(MAX_KILL_DELAY.mul_f64(rand::random()));
            // Dropping the process sends SIGKILL.
            drop(broker);
            kill_count += 1;
            broker = fixture.start_broker("a");
        }
        broker
    });
    let committed_count = progress.committed_count.into_inner();
    assert!(committed_count >= lease_count, "only {committed_count} of {lease_count} statements committed");
    assert_receipts_match_rows(fixture);
    broker.stop();
    wait_until("every role, lease and session to end", || fixture.count_leased_resources() == "0|0|0");
    kill_count
}

/// Inserts rows with unique ids until all clients together have committed `lease_count` of them.
fn run_client(socket_path: &Path, progress: &Progress, lease_count: usize) {
    let max_call_count = MAX_CALLS_PER_LEASE * lease_count;
    while progress.committed_count.load(Relaxed) < lease_count && progress.sent_count.load(Relaxed) < max_call_count {
        let mut connection = wait_for("the broker to listen", || AgentConnection::connect(socket_path).ok());
        let row_id = progress.sent_count.fetch_add(1, Relaxed);
        connection.send_call(&build_sql_call("own", &format!("INSERT INTO orders VALUES ({row_id})")));
        let reply = connection.read_final_reply();
        if reply["status"] == "committed" {
            progress.committed_count.fetch_add(1, Relaxed);
        }
    }
}

/// Asserts that every dispatch has exactly one outcome, and that the table holds exactly the rows that the log reports
/// as committed.
pub fn assert_receipts_match_rows(fixture: &BrokerFixture) {
    let dispatched_ids = BTreeSet::from_iter(list_request_ids(fixture, "step=dispatched"));
    // A dispatch that was never logged still gets a `not_run` outcome, so there may be more outcomes than dispatches.
    let outcome_ids = wait_for("an outcome for each dispatch", || {
        let outcome_ids = list_request_ids(fixture, "step=outcome");
        dispatched_ids.is_subset(&outcome_ids.iter().cloned().collect()).then_some(outcome_ids)
    });
    assert_eq!(outcome_ids.len(), BTreeSet::from_iter(&outcome_ids).len(), "a dispatch has two outcomes");

    let committed_ids = BTreeSet::from_iter(list_request_ids(fixture, "outcome=committed"));
    let decisions = fixture.query_receipts(&["step=judged"]);
    let mut logged_statements: Vec<_> = decisions
        .iter()
        .filter(|decision| committed_ids.contains(expect_str(&decision["request"])))
        .map(|decision| expect_str(&decision["content"]["action"]["sql"]["statement"]))
        .collect();
    logged_statements.sort_unstable();

    let rows = fixture.run_sql("SELECT format('INSERT INTO orders VALUES (%s)', id) FROM orders");
    let mut executed_statements: Vec<_> = rows.lines().collect();
    executed_statements.sort_unstable();
    // `assert_eq!` would print thousands of statements.
    assert!(
        executed_statements == logged_statements,
        "the table's {} rows differ from the log's {} commits",
        executed_statements.len(),
        logged_statements.len()
    );
}

/// Returns the request id of each broker receipt that matches `condition`.
fn list_request_ids(fixture: &BrokerFixture, condition: &str) -> Vec<String> {
    fixture.query_receipts(&[condition]).iter().map(|receipt| expect_str(&receipt["request"]).to_owned()).collect()
}
