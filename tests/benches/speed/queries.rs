//! Queries on a large log, and the same queries on a PostgreSQL jsonb table with a GIN index.

use std::{fs, time::Duration};

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess},
    receipts::{ReceiptGenerator, derive_digest},
};

use crate::{
    load,
    measure::{compute_median, measure_median_duration, measure_rate, sum_file_sizes},
    postgres_baseline::PostgresBaseline,
    report::{Measurement, RowSink, format_milliseconds, format_rate, print_row, print_table_header},
};

/// The API's default page size.
const PAGE_SIZE: u64 = 100;
/// The number of `QUERY_CASES`, from the first, that are indexed lookups with a latency target.
const LOOKUP_CASE_COUNT: usize = 2;
const MAX_LOOKUP_MILLISECONDS: u64 = 20;
/// The target for scans, in receipts per second.
const MIN_SCAN_RATE: f64 = 1e6;
const SCHEMA_SQL: &str = "create table receipts (n bigint generated always as identity, body jsonb); \
    create index on receipts using gin (body jsonb_path_ops)";

/// One query, as an HTTP path and as SQL. Each run builds it from a random receipt's number, to avoid cache hits.
struct QueryCase {
    label: &'static str,
    run_count: usize,
    build_path: fn(u64) -> String,
    build_sql: fn(u64) -> String,
}

const QUERY_CASES: [QueryCase; 5] = [
    QueryCase {
        label: "one receipt, by a nested field",
        run_count: 21,
        build_path: |number| format!("/v1/receipts?where=data.digest={}", derive_digest(number)),
        build_sql: |number| {
            format!(
                r#"select body from receipts where body @> '{{"data":{{"digest":"{}"}}}}' order by n limit {PAGE_SIZE}"#,
                derive_digest(number)
            )
        },
    },
    QueryCase {
        label: "first page of one agent in 1,000",
        run_count: 21,
        build_path: |number| {
            format!("/v1/receipts?where=actor=agent-{:03}&where=outcome=allow&order=newest", number % 1000)
        },
        build_sql: |number| {
            format!(
                r#"select body from receipts where body @> '{{"actor":"agent-{:03}","outcome":"allow"}}' order by n desc limit {PAGE_SIZE}"#,
                number % 1000
            )
        },
    },
    QueryCase {
        label: "count of one agent",
        run_count: 5,
        build_path: |number| format!("/v1/counts?where=actor=agent-{:03}", number % 1000),
        build_sql: |number| {
            format!(r#"select count(*) from receipts where body @> '{{"actor":"agent-{:03}"}}'"#, number % 1000)
        },
    },
    QueryCase {
        label: "scan for a prefix",
        run_count: 3,
        build_path: |number| format!("/v1/counts?where=data.digest^={:.6}", derive_digest(number)),
        build_sql: |number| {
            format!("select count(*) from receipts where body->'data'->>'digest' like '{:.6}%'", derive_digest(number))
        },
    },
    QueryCase {
        label: "count of everything by agent",
        run_count: 3,
        build_path: |_| "/v1/counts?group_by=actor".into(),
        build_sql: |_| "select body->>'actor', count(*) from receipts group by 1".into(),
    },
];

/// Measures lookups and scans on the first replica of `cluster`, which holds `receipt_count` generated receipts.
pub fn report_queries(cluster: &Cluster, receipt_count: u64, add_row: RowSink) {
    let replica = &cluster[0];
    for case in &QUERY_CASES[..LOOKUP_CASE_COUNT] {
        let latency = measure_http_query(replica, case, receipt_count);
        add_row(&format!("query: {}", case.label), Measurement::from_latency(latency, MAX_LOOKUP_MILLISECONDS));
    }
    let command_latency = measure_median_duration(21, || {
        let condition = format!("data.digest={}", derive_digest(rand::random_range(0..receipt_count)));
        let results = replica.run_cli(["query", &condition]).expect_success();
        assert!(results.contains("agent-"), "{condition} matched no receipt");
    });
    add_row("`query` for one receipt", Measurement::from_latency(command_latency, MAX_LOOKUP_MILLISECONDS));

    let measure_scan = |args: &[&str]| {
        let rate = measure_rate(receipt_count, || replica.run_cli(args).expect_success());
        Measurement::from_rate(rate, MIN_SCAN_RATE)
    };
    let prefix_condition = format!("data.digest^={:.6}", derive_digest(0));
    add_row("`query` by prefix, a scan", measure_scan(&["query", "--count", &prefix_condition]));
    add_row("`query --text`, a scan", measure_scan(&["query", "--count", "--text", "no such words"]));
    replica.run_cli(["query", "--bundle", "evidence", "actor=agent-007"]).expect_success();
    add_row("`audit --complete`", measure_scan(&["audit", &replica.url, "--complete", "evidence"]));
    fs::remove_file(cluster.path("evidence")).expect("remove the bundle");
}

pub fn run_postgres_section(receipt_count: u64) {
    print_table_header("Beside PostgreSQL");
    let Some(postgres) = PostgresBaseline::start() else { return print_row("all", "not run: it is not installed") };
    let mut cluster = Cluster::start(1, &[]);
    let load_rate = load::append_in_bulk(&cluster[0], ReceiptGenerator::DEFAULT, receipt_count);
    postgres.run_sql(SCHEMA_SQL, &[]);
    let lines = ReceiptGenerator::DEFAULT.generate_lines(0..receipt_count);
    let copy_rate = measure_rate(receipt_count, || postgres.run_sql("copy receipts (body) from stdin", &lines));
    print_row(
        format!("load {receipt_count} receipts, indexed"),
        format!("{}; PostgreSQL {}", format_rate(load_rate), format_rate(copy_rate)),
    );

    postgres.run_sql("vacuum analyze receipts", &[]);
    postgres.run_sql("checkpoint", &[]);
    for case in &QUERY_CASES {
        let latency = measure_http_query(&cluster[0], case, receipt_count);
        let statements = (0..case.run_count).map(|_| (case.build_sql)(rand::random_range(0..receipt_count)));
        let postgres_latency = compute_median(postgres.time_statements(statements));
        print_row(
            case.label,
            format!("{}; PostgreSQL {}", format_milliseconds(latency), format_milliseconds(postgres_latency)),
        );
    }

    cluster.replicas[0].stop();
    let log_bytes = sum_file_sizes(&cluster[0].data_directory);
    let size_output = postgres.run_sql("select pg_total_relation_size('receipts')", &[]);
    let table_bytes: u64 = size_output.trim().parse().expect("the table's size is a number");
    print_row(
        "disk per receipt",
        format!("{} B; PostgreSQL {} B", log_bytes / receipt_count, table_bytes / receipt_count),
    );
}

/// Returns the median latency of `case` over HTTP.
fn measure_http_query(replica: &ReplicaProcess, case: &QueryCase, receipt_count: u64) -> Duration {
    measure_median_duration(case.run_count, || {
        let path = (case.build_path)(rand::random_range(0..receipt_count));
        let response = replica.get_json(&path);
        assert!(
            response["count"].as_u64() > Some(0) || response["receipts"][0].is_object(),
            "{path} matched no receipt"
        );
    })
}
