//! The benchmark. It measures the release binary at its default settings, and its baselines in the same run.
//!
//! After `cargo build --release`, `cargo bench --workspace --bench speed` prints the tables of docs/performance.md and
//! draws its chart. `COUNTERFOIL_BINARY` selects another binary to measure.

mod appends;
mod automerge_baseline;
mod broker;
mod cluster;
mod etcd_baseline;
mod files;
mod load;
mod logs;
mod measure;
mod mint;
mod postgres_baseline;
mod queries;
mod report;
mod simulated;

use std::{path::PathBuf, process::Command};

use clap::{Parser, ValueEnum};
use counterfoil_tests::receipts::ReceiptGenerator;

/// Enough for the largest number of connections.
const OPEN_FILE_LIMIT: u64 = 1 << 14;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Loading, appending, proving, querying, auditing and catching up, for each log length and receipt size
    Logs,
    /// Public audit events, from a file
    Files,
    /// Loading and querying, compared with PostgreSQL
    Postgres,
    /// Cosigning, and the time that replicas take to converge
    Cluster,
    /// Convergence and traffic of up to 100 replicas, in virtual time
    Simulated,
    /// Mints and redemptions, compared with etcd, and the signer under a flood
    Mint,
    /// Brokered statements, compared with leasing a role manually, and leases while the broker is killed
    Broker,
    /// The main write paths and their baselines, with 5 ms added to every sync. Needs strace
    SlowDisk,
}

#[derive(Parser)]
struct Args {
    /// The sections to run [default: all]
    sections: Vec<Section>,
    /// The number of receipts in each log
    #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
    receipts: Vec<u64>,
    /// The receipt sizes, from 100 bytes
    #[arg(long, value_delimiter = ',', default_value = "100,400,20000", value_parser = clap::value_parser!(u32).range(100..=1 << 20))]
    bytes: Vec<u32>,
    /// Skip the logs whose receipts total more than this
    #[arg(long, default_value_t = 20)]
    max_gigabytes: u64,
    /// The plain HTTP URL of a Tessera log that accepts `POST /add`, as a baseline for single appends
    #[arg(long, value_name = "URL")]
    tessera: Option<String>,
    /// The number of leases that the broker makes while it is killed repeatedly
    #[arg(long, default_value_t = 10_000)]
    leases: usize,
    /// The output path of the chart
    #[arg(long, default_value_os_t = counterfoil_tests::workspace_root().join("target/performance.svg"))]
    chart: PathBuf,
    /// Set on the child process that serves the empty handler
    #[arg(long, hide = true)]
    empty_handler: bool,
    /// Set on the child process that runs under strace
    #[arg(long, hide = true)]
    syncs_are_slowed: bool,
    /// Passed by Cargo, and ignored
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let args = Args::parse();
    if args.empty_handler {
        return appends::serve_empty_handler();
    }
    // The current limit may be sufficient. If it is not, opening a connection reports that.
    let _ = rlimit::increase_nofile_limit(OPEN_FILE_LIMIT);
    if args.syncs_are_slowed {
        return run_slow_disk_section();
    }
    let is_selected = |section| args.sections.is_empty() || args.sections.contains(&section);
    let generators: Vec<_> = args.bytes.iter().map(|&size| ReceiptGenerator(size as usize)).collect();
    let min_receipt_count = *args.receipts.iter().min().expect("--receipts has a value");
    if is_selected(Section::Logs) {
        logs::run_section(&args.receipts, &generators, args.max_gigabytes, args.tessera.as_deref());
    }
    if is_selected(Section::Files) {
        files::run_section(min_receipt_count);
    }
    if is_selected(Section::Postgres) {
        queries::run_postgres_section(min_receipt_count);
    }
    if is_selected(Section::Cluster) {
        cluster::run_section(&generators, min_receipt_count);
    }
    if is_selected(Section::Simulated) {
        simulated::run_section();
    }
    if is_selected(Section::Mint) {
        mint::run_section();
    }
    if is_selected(Section::Broker) {
        broker::run_section(args.leases);
    }
    report::write_chart(&args.chart);
    if is_selected(Section::SlowDisk) {
        rerun_with_slow_syncs();
    }
}

/// Runs this program again under strace, which delays the sync system calls of every process, and so slows etcd and
/// PostgreSQL as much as Counterfoil.
fn rerun_with_slow_syncs() {
    let mut strace = Command::new("strace");
    strace.args(["--follow-forks", "--seccomp-bpf", "--quiet=all", "--signal=none", "--status=unavailable"]);
    // strace stops a new thread at every system call until the thread makes a traced one. Every thread starts with
    // `set_robust_list` or `sigaltstack`, so tracing those two ends that overhead at once.
    strace.args(["--trace=fsync,fdatasync,set_robust_list,sigaltstack", "--inject=fsync,fdatasync:delay_exit=5ms"]);
    strace.arg(std::env::current_exe().expect("find the benchmark's executable")).arg("--syncs-are-slowed");
    match strace.status() {
        Ok(status) => assert!(status.success(), "the run with slowed syncs ended with {status}"),
        Err(error) => println!("\nSlowed syncs: not run, since strace cannot be started: {error}"),
    }
}

/// Measures only the operations that wait for a sync.
fn run_slow_disk_section() {
    report::print_table_header("With 5 ms added to every sync");
    logs::report_writes();
    cluster::report_quorum_appends(&[ReceiptGenerator::DEFAULT]);
    mint::report_writes();
    broker::report_statements();
}
