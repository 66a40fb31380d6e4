//! Random scenarios. `COUNTERFOIL_SEEDS=FROM..TO` runs another range of seeds, or replays one.

use std::{
    any::Any,
    collections::BTreeMap,
    ops::Range,
    panic,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use counterfoil_tests::sim;
use parking_lot::Mutex;

const DEFAULT_SEEDS: Range<u64> = 0..200;
/// No new scenario starts after this many have failed.
const MAX_FAILURES: usize = 12;
/// The minimum total count of each of [`REQUIRED_EVENTS`] over [`DEFAULT_SEEDS`].
const MIN_EVENT_COUNT: usize = 20;
/// The scenarios would still pass if one of these stopped occurring, so the test checks their counts.
const REQUIRED_EVENTS: &[&str] = &[
    "partition",
    "isolation",
    "intermediary",
    "one-way link",
    "message loss",
    "jitter",
    "crash",
    "power loss",
    "crash during a write",
    "restore",
    "clone",
    "clock skew",
    "bit flip",
    "rotation",
    "retirement",
    "join",
    "equivocation",
    "invalid message",
    "fork",
    "proof",
];

#[derive(Default)]
struct ScenarioResults {
    failures: Vec<String>,
    event_counts: BTreeMap<&'static str, usize>,
}

fn read_seed_range() -> Range<u64> {
    let Ok(text) = std::env::var("COUNTERFOIL_SEEDS") else { return DEFAULT_SEEDS };
    let seeds = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    seeds
        .filter(|seeds: &Range<u64>| !seeds.is_empty())
        .unwrap_or_else(|| panic!("COUNTERFOIL_SEEDS is {text:?}; expected a non-empty range such as 7..8"))
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted_message = payload.downcast_ref::<String>().map(String::as_str);
    formatted_message.or(payload.downcast_ref().copied()).unwrap_or("the panic has no message")
}

/// Runs the scenario of each of `seeds`, with one thread per core.
fn run_scenarios(seeds: Range<u64>) -> ScenarioResults {
    let next_seed = AtomicU64::new(seeds.start);
    let results = Mutex::new(ScenarioResults::default());
    let run_worker = || {
        while results.lock().failures.len() < MAX_FAILURES {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                break;
            }
            match panic::catch_unwind(|| sim::run_scenario(seed)) {
                Ok(report) => {
                    for (event_name, count) in report.event_counts {
                        *results.lock().event_counts.entry(event_name).or_default() += count;
                    }
                }
                Err(payload) => {
                    let message = get_panic_message(&*payload);
                    results.lock().failures.push(format!("COUNTERFOIL_SEEDS={seed}..{}: {message}", seed + 1));
                }
            }
        }
    };
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(run_worker);
        }
    });
    results.into_inner()
}

#[test]
fn every_invariant_holds_after_random_faults() {
    let seeds = read_seed_range();
    let ScenarioResults { failures, event_counts } = run_scenarios(seeds.clone());
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    println!("{event_counts:?}");

    if seeds == DEFAULT_SEEDS {
        for event_name in REQUIRED_EVENTS {
            let count = event_counts.get(event_name).copied().unwrap_or(0);
            assert!(count >= MIN_EVENT_COUNT, "{event_name:?} occurred only {count} times: {event_counts:?}");
        }
    }
}

#[test]
fn a_seed_determines_the_trace() {
    let reports = [1, 2, 3].map(sim::run_scenario);
    assert_eq!(reports, [1, 2, 3].map(sim::run_scenario));
    assert_ne!(reports[0].trace_hash, reports[1].trace_hash);
}
