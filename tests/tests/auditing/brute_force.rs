//! Compares search, pagination and counts with a brute-force filter that shares no code with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use counterfoil_log::{
    Replica, ReplicaOptions, StoreLimits, Submission, ValidatedReceipt,
    search::{Grouping, HeadRefSet, Search, SearchScope},
};
use counterfoil_tests::faulty_disk::FaultyDisk;
use counterfoil_verify::{Hash, leaf::Time, query::Query};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

const KEYS: [&str; 4] = ["a", "b", "a.b", "n"];
const PATHS: [&str; 8] = ["a", "b", "n", "a.b", "a.a", "a.b.n", "b.a.b", "serial"];
const WORDS: [&str; 6] = ["red", "Redder", "blue", "Ünï \"q\"", "7", ""];
const WRITERS: [&str; 3] = ["ann", "bo", "cy"];
const MAX_DEPTH: u32 = 2;
const BATCH_COUNT: usize = 60;
const QUERIES_PER_SEED: usize = 60;

/// One entry of the feed, as the reference filter sees it.
struct Placement {
    id: Hash,
    receipt: Value,
    writer: &'static str,
    time: Time,
}

/// The state of the log between two batches.
#[derive(Default)]
struct Snapshot {
    placement_count: usize,
    heads: HeadRefSet,
}

fn generate_value(rng: &mut StdRng, depth: u32) -> Value {
    // The first five choices are scalars.
    let choice_count = if depth < MAX_DEPTH { 8 } else { 5 };
    match rng.random_range(0..choice_count) {
        0 | 1 => json!(WORDS.choose(rng)),
        2 => json!(rng.random_range(-3..400)),
        3 => json!(f64::from(rng.random_range(0..20)) / 2.0),
        4 => [json!(true), Value::Null].choose(rng).unwrap().clone(),
        5 => (0..rng.random_range(0..3)).map(|_| generate_value(rng, depth + 1)).collect(),
        _ => generate_object(rng, depth + 1),
    }
}

fn generate_object(rng: &mut StdRng, depth: u32) -> Value {
    (0..rng.random_range(1..4)).map(|_| (*KEYS.choose(rng).unwrap(), generate_value(rng, depth))).collect()
}

/// Generates a receipt. One in ten repeats an earlier one.
fn generate_receipt(rng: &mut StdRng, placements: &[Placement]) -> Value {
    if let Some(earlier) = placements.choose(rng)
        && rng.random_bool(0.1)
    {
        return earlier.receipt.clone();
    }
    let mut receipt = generate_object(rng, 0);
    receipt["serial"] = rng.random_range(0..2000).into();
    receipt
}

/// Returns each scalar in `value` with its dotted path. `prefix` is the path of `value`, with a leading dot.
fn list_scalars<'a>(value: &'a Value, prefix: &str) -> Vec<(String, &'a Value)> {
    match value {
        Value::Array(elements) => elements.iter().flat_map(|element| list_scalars(element, prefix)).collect(),
        Value::Object(members) => {
            members.iter().flat_map(|(key, member)| list_scalars(member, &format!("{prefix}.{key}"))).collect()
        }
        scalar => vec![(prefix[1..].into(), scalar)],
    }
}

fn format_scalar(scalar: &Value) -> String {
    match scalar {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_f64().unwrap().to_string(),
        other => other.to_string(),
    }
}

/// Returns the value of a number, or of a string that spells one.
fn parse_number(scalar: &Value) -> Option<f64> {
    format_scalar(scalar).parse().ok()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FilterKind {
    EqualsWord,
    EqualsInteger,
    EqualsDecimal,
    Prefix,
    GreaterThan,
    AtMost,
    Text,
    Writer,
    From,
    To,
}

impl FilterKind {
    const ALL: [Self; 10] = [
        Self::EqualsWord,
        Self::EqualsInteger,
        Self::EqualsDecimal,
        Self::Prefix,
        Self::GreaterThan,
        Self::AtMost,
        Self::Text,
        Self::Writer,
        Self::From,
        Self::To,
    ];
}

/// A query parameter, with the reference implementation of its meaning.
struct Filter {
    name: &'static str,
    value: String,
    predicate: Box<dyn Fn(&Placement) -> bool>,
}

impl Filter {
    fn new(name: &'static str, value: impl ToString, predicate: impl Fn(&Placement) -> bool + 'static) -> Self {
        Self { name, value: value.to_string(), predicate: Box::new(predicate) }
    }

    /// The `where` filter of `path` followed by `comparison`. It matches if a scalar at `path` satisfies `predicate`.
    fn from_condition(path: &'static str, comparison: &str, predicate: impl Fn(&Value) -> bool + 'static) -> Self {
        Self::new("where", format!("{path}{comparison}"), move |placement| {
            let scalars = list_scalars(&placement.receipt, "");
            scalars.iter().any(|(scalar_path, scalar)| scalar_path == path && predicate(scalar))
        })
    }
}

fn generate_filter(rng: &mut StdRng, placements: &[Placement], kind: FilterKind) -> Filter {
    let path = *PATHS.choose(rng).unwrap();
    let word = *WORDS.choose(rng).unwrap();
    let writer = *WRITERS.choose(rng).unwrap();
    let number = f64::from(rng.random_range(0..12));
    let time = placements.choose(rng).unwrap().time;
    match kind {
        FilterKind::EqualsWord => {
            Filter::from_condition(path, &format!("={word}"), move |scalar| format_scalar(scalar) == word)
        }
        FilterKind::EqualsInteger => {
            Filter::from_condition(path, &format!("={number}"), move |scalar| parse_number(scalar) == Some(number))
        }
        FilterKind::EqualsDecimal => {
            Filter::from_condition(path, &format!("={number}.0"), move |scalar| scalar.as_f64() == Some(number))
        }
        FilterKind::Prefix => Filter::from_condition(path, "^=Red", |scalar| format_scalar(scalar).starts_with("Red")),
        FilterKind::GreaterThan => {
            Filter::from_condition(path, &format!(">{number}"), move |scalar| parse_number(scalar) > Some(number))
        }
        FilterKind::AtMost => Filter::from_condition(path, &format!("<={number}"), move |scalar| {
            parse_number(scalar).is_some_and(|value| value <= number)
        }),
        FilterKind::Text => Filter::new("text", "üNÏ", |placement| {
            list_scalars(&placement.receipt, "").iter().any(|(_, scalar)| format_scalar(scalar).contains("Ünï"))
        }),
        FilterKind::Writer => Filter::new("writer", writer, move |placement| placement.writer == writer),
        FilterKind::From => Filter::new("from", time, move |placement| placement.time >= time),
        FilterKind::To => Filter::new("to", time, move |placement| placement.time < time),
    }
}

/// Generates up to two filters of distinct kinds.
fn generate_filters(rng: &mut StdRng, placements: &[Placement]) -> Vec<Filter> {
    let mut kinds: BTreeSet<_> = (0..rng.random_range(0..3)).map(|_| *FilterKind::ALL.choose(rng).unwrap()).collect();
    // Two random times could form a reversed range, which is not a valid query.
    if kinds.contains(&FilterKind::To) {
        kinds.remove(&FilterKind::From);
    }
    kinds.into_iter().map(|kind| generate_filter(rng, placements, kind)).collect()
}

/// Starts a replica with small segments, and a clock that advances by 700 ms on each read.
fn start_replica() -> Replica {
    let clock_ms = AtomicU64::new(1_800_000_000_000);
    let options = ReplicaOptions {
        clock: Arc::new(move || Time(clock_ms.fetch_add(700, Ordering::Relaxed))),
        limits: StoreLimits { segment_entries: 300, ..StoreLimits::default() },
        ..ReplicaOptions::new(counterfoil_api::now)
    };
    let replica = Replica::open(FaultyDisk::default().replica_directory(), options).unwrap();
    replica.start(None).unwrap();
    replica
}

/// Appends random batches. Returns every placement, and a snapshot before the first batch and after each one.
fn populate_replica(replica: &Replica, rng: &mut StdRng) -> (Vec<Placement>, Vec<Snapshot>) {
    let mut placements = Vec::new();
    let mut snapshots = vec![Snapshot::default()];
    for _ in 0..BATCH_COUNT {
        let writer = *WRITERS.choose(rng).unwrap();
        let batch_size = *[1, 3, 150].choose(rng).unwrap();
        let receipts: Vec<_> = (0..batch_size).map(|_| generate_receipt(rng, &placements)).collect();
        let validated: Vec<_> = receipts
            .iter()
            .map(|receipt| ValidatedReceipt::new("receipt", receipt.to_string().into()).unwrap())
            .collect();
        let ids: Vec<_> = validated.iter().map(ValidatedReceipt::id).collect();
        let submission = Submission { writer: writer.into(), kind: "receipt", receipts: validated };
        let results = replica.append_submissions(&[submission]).remove(0).unwrap();
        for ((receipt, id), result) in receipts.into_iter().zip(ids).zip(results) {
            if !result.is_duplicate {
                let time = replica.store().find_placements(&id).unwrap().last().unwrap().header().time;
                placements.push(Placement { id, receipt, writer, time });
            }
        }
        replica.store().run_maintenance().unwrap();
        snapshots.push(Snapshot { placement_count: placements.len(), heads: replica.store().current_heads() });
    }
    (placements, snapshots)
}

/// Returns each receipt's first placement that satisfies `filters`, if that lies between `since` and `as_of`.
fn find_expected_matches<'a>(
    placements: &'a [Placement],
    filters: &[Filter],
    since: &Snapshot,
    as_of: &Snapshot,
) -> Vec<&'a Placement> {
    let mut matched_ids = BTreeSet::new();
    let mut matches = Vec::new();
    for (index, placement) in placements[..as_of.placement_count].iter().enumerate() {
        if !filters.iter().all(|filter| (filter.predicate)(placement)) {
            continue;
        }
        let is_first_match = matched_ids.insert(placement.id);
        if is_first_match && index >= since.placement_count {
            matches.push(placement);
        }
    }
    matches
}

/// Runs one random query, and compares its pages and counts with the reference. Returns the number of matches.
fn check_random_query(
    replica: &Replica,
    rng: &mut StdRng,
    placements: &[Placement],
    snapshots: &[Snapshot],
    seed: u64,
) -> usize {
    let filters = generate_filters(rng, placements);
    let mut query = Query::default();
    for filter in &filters {
        query.add_filter(filter.name, &filter.value, Time(0)).unwrap();
    }
    assert_eq!(Query::try_from(query.to_parameters()).unwrap(), query);
    let as_of = snapshots[BATCH_COUNT * 2 / 3..].choose(rng).unwrap();
    let since = if rng.random() { &snapshots[0] } else { snapshots[..BATCH_COUNT / 2].choose(rng).unwrap() };
    let create_scope = || SearchScope::new(replica.store(), &as_of.heads, &since.heads).unwrap();
    let mut expected = find_expected_matches(placements, &filters, since, as_of);
    let is_newest_first = rng.random();
    if is_newest_first {
        expected.reverse();
    }

    let page_size = rng.random_range(1..400) + expected.len() / 5;
    let mut actual_ids = Vec::new();
    let mut positions = None;
    loop {
        let mut search = Search::new(create_scope(), query.clone(), is_newest_first, positions.as_deref()).unwrap();
        let page: Vec<_> = iter::from_fn(|| search.next_hit().unwrap()).take(page_size).map(|hit| hit.id).collect();
        if page.is_empty() {
            break;
        }
        actual_ids.extend(page);
        positions = Some(search.positions());
    }
    assert!(
        actual_ids.iter().eq(expected.iter().map(|placement| &placement.id)),
        "seed {seed}: {query}: {} ids differ from the {} expected",
        actual_ids.len(),
        expected.len()
    );

    let mut expected_groups = BTreeMap::new();
    for placement in &expected {
        *expected_groups.entry(Some(placement.writer.to_owned())).or_insert(0) += 1;
    }
    let counts = create_scope().count_matches(query.clone(), &Grouping::Writer).unwrap();
    assert_eq!(counts.total, expected.len() as u64, "seed {seed}: {query}");
    assert_eq!(BTreeMap::from_iter(counts.groups), expected_groups, "seed {seed}: {query}");
    expected.len()
}

#[test]
fn every_query_result_equals_a_brute_force_filter() {
    let mut nonempty_result_count = 0;
    for seed in 0..3 {
        let mut rng = StdRng::seed_from_u64(seed);
        let replica = start_replica();
        let (placements, snapshots) = populate_replica(&replica, &mut rng);
        for _ in 0..QUERIES_PER_SEED {
            let match_count = check_random_query(&replica, &mut rng, &placements, &snapshots, seed);
            nonempty_result_count += usize::from(match_count > 0);
        }
    }
    assert!(nonempty_result_count > 80, "only {nonempty_result_count} queries had a match");
}
