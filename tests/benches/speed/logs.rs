//! The measurements that depend on the length of a log or on the size of its receipts.

use std::{fs, io::Write, process::Stdio, time::Duration};

use counterfoil_tests::{
    process::{Cluster, CommandOutput},
    receipts::ReceiptGenerator,
};
use counterfoil_verify::{Hash, Policy, Proof};

use crate::{
    appends, cluster, load,
    measure::{measure_median_duration, measure_rate, read_peak_megabytes, sum_file_sizes, time_operation},
    queries,
    report::{Measurement, MultiColumnTable, RowSink, format_milliseconds, format_rate, print_row},
};

/// The target for bulk appends and for catching up, in receipts per second.
const MIN_BULK_RATE: f64 = 200e3;
/// The number of random ids that the proof requests cycle through.
const SAMPLED_ID_COUNT: usize = 150_000;
const PROOF_RUN_DURATION: Duration = Duration::from_secs(4);
/// A log with more receipt bytes than this is audited from disk only once.
const MAX_REPEATED_AUDIT_BYTES: u64 = 1 << 32;

/// Prints one column for each combination of receipt size and log length whose receipts fit in `max_gigabytes`.
pub fn run_section(
    receipt_counts: &[u64],
    generators: &[ReceiptGenerator],
    max_gigabytes: u64,
    tessera_url: Option<&str>,
) {
    let mut table = MultiColumnTable::default();
    for &generator in generators {
        for &receipt_count in receipt_counts {
            if generator.0 as u64 * receipt_count <= max_gigabytes * 1_000_000_000 {
                add_column(&mut table, generator, receipt_count, tessera_url);
            }
        }
    }
    table.print("One replica");
}

/// Measures only the operations that wait for a sync.
pub fn report_writes() {
    let cluster = Cluster::start(1, &[]);
    let rate = load::append_in_bulk(&cluster[0], ReceiptGenerator::DEFAULT, 1_000_000);
    print_row("bulk append over HTTP", Measurement::from_rate(rate, MIN_BULK_RATE));
    appends::report_appends(&cluster[0], ReceiptGenerator::DEFAULT, None, &mut |label, measurement| {
        print_row(label, measurement)
    });
}

fn add_column(
    table: &mut MultiColumnTable,
    generator: ReceiptGenerator,
    receipt_count: u64,
    tessera_url: Option<&str>,
) {
    table.begin_column(format!("{}M of {} B", receipt_count as f64 / 1e6, generator.0));
    // The targets apply only to the receipt size with which the baselines were measured.
    let has_targets = generator == ReceiptGenerator::DEFAULT;
    let mut add_row = |label: &str, measurement: Measurement| {
        table.add_measurement(label, if has_targets { measurement } else { measurement.without_target() });
    };
    LogBenchmark { cluster: Cluster::start(1, &[]), generator, receipt_count }.run(tessera_url, &mut add_row);
    let pipe_rate = measure_piped_append_rate(generator, receipt_count);
    add_row("bulk append, through a pipe to `append`", Measurement::from_rate(pipe_rate, MIN_BULK_RATE));
}

fn measure_piped_append_rate(generator: ReceiptGenerator, receipt_count: u64) -> f64 {
    let cluster = Cluster::start(1, &[]);
    let mut command = cluster[0].build_command();
    command.args(["append", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let (duration, output) = time_operation(|| {
        let mut child = command.spawn().expect("start `append`");
        let mut stdin = child.stdin.take().expect("standard input is a pipe");
        for numbers in generator.split_into_batches(receipt_count) {
            stdin.write_all(&generator.generate_lines(numbers)).expect("write to `append`");
        }
        drop(stdin);
        child.wait_with_output().expect("wait for `append`")
    });
    assert!(output.status.success(), "`append` failed: {output:?}");
    receipt_count as f64 / duration.as_secs_f64()
}

/// One replica, which is filled with `receipt_count` receipts and then measured.
struct LogBenchmark {
    cluster: Cluster,
    generator: ReceiptGenerator,
    receipt_count: u64,
}

impl LogBenchmark {
    fn run(mut self, tessera_url: Option<&str>, add_row: RowSink) {
        let bulk_rate = load::append_in_bulk(&self.cluster[0], self.generator, self.receipt_count);
        add_row("bulk append over HTTP", Measurement::from_rate(bulk_rate, MIN_BULK_RATE));
        self.report_proofs(add_row);
        queries::report_queries(&self.cluster, self.receipt_count, add_row);
        let replica = &self.cluster[0];
        let audit_rate = measure_rate(self.receipt_count, || replica.run_cli(["audit", &replica.url]).expect_success());
        add_row("`audit` over HTTP", format_rate(audit_rate).into());
        let first_run_megabytes = read_peak_megabytes(replica);

        self.cluster.replicas[0].stop();
        let bytes_per_receipt = sum_file_sizes(&self.cluster[0].data_directory) / self.receipt_count;
        add_row("`audit` from disk", Measurement::from_rate(self.measure_disk_audit_rate(), 2.5e6));
        let startup_duration = measure_median_duration(3, || self.cluster.replicas[0].restart());
        add_row("start-up", format_milliseconds(startup_duration).into());

        let catch_up = cluster::measure_catch_up(&self.cluster[0], self.generator, self.receipt_count);
        add_row("a new replica catches up", Measurement::from_rate(catch_up.receipts_per_second, MIN_BULK_RATE));
        appends::report_appends(&self.cluster[0], self.generator, tessera_url, add_row);
        add_row("`append` of one receipt", format_milliseconds(self.measure_append_command()).into());
        add_row("disk per receipt, with indexes", Measurement::from_size(bytes_per_receipt, 250, "B"));
        let peak_megabytes =
            first_run_megabytes.max(catch_up.peak_megabytes).max(read_peak_megabytes(&self.cluster[0]));
        add_row("peak memory of either replica", Measurement::from_size(peak_megabytes, 256, "MB"));
    }

    fn report_proofs(&self, add_row: RowSink) {
        let replica = &self.cluster[0];
        let ids: Vec<_> = (0..SAMPLED_ID_COUNT).map(|_| self.pick_random_id()).collect();
        let mut ids = ids.into_iter().cycle();
        let token = replica.token.clone();
        let stats = load::send_for_duration(&replica.url, 64, PROOF_RUN_DURATION, move |buffer| {
            let id = ids.next().expect("the cycle never ends");
            load::write_get_request(buffer, format_args!("/v1/receipts/{id}/proof"), &token);
        });
        add_row("proof of a random entry over HTTP", Measurement::from_rate(stats.requests_per_second, 20e3));

        let mut proof_text = String::new();
        let proof_latency = measure_median_duration(21, || {
            proof_text = replica.run_cli(["proof", &self.pick_random_id().to_string()]).expect_success();
        });
        add_row("`proof`", format_milliseconds(proof_latency).into());

        fs::write(self.cluster.path("one.tlog-proof"), &proof_text).expect("write the proof");
        let verify_latency =
            measure_median_duration(51, || self.cluster.run_offline(["verify", "one.tlog-proof"]).expect_success());
        add_row("`verify`", Measurement::from_latency(verify_latency, 10));

        let policy_text = fs::read_to_string(&self.cluster.policy_file).expect("read the policy");
        let policy: Policy = policy_text.parse().expect("parse the policy");
        let library_latency = measure_median_duration(501, || {
            let proof: Proof = proof_text.parse().expect("parse the proof");
            policy.verify(&proof).expect("verify the proof");
        });
        add_row("verifying in the library", format_milliseconds(library_latency).into());
    }

    fn pick_random_id(&self) -> Hash {
        self.generator.compute_id(rand::random_range(0..self.receipt_count))
    }

    /// The replica must be stopped.
    fn measure_disk_audit_rate(&self) -> f64 {
        let total_bytes = self.generator.0 as u64 * self.receipt_count;
        let run_count = if total_bytes > MAX_REPEATED_AUDIT_BYTES { 1 } else { 3 };
        let duration =
            measure_median_duration(run_count, || self.cluster.run_offline(["audit", "replica-1"]).expect_success());
        self.receipt_count as f64 / duration.as_secs_f64()
    }

    /// Returns the median duration of an `append` command that appends one new receipt.
    fn measure_append_command(&self) -> Duration {
        let mut number = self.receipt_count;
        measure_median_duration(21, || {
            let receipt = self.generator.generate_lines(number..number + 1);
            number += 1;
            let mut command = self.cluster[0].build_command();
            CommandOutput::capture_with_input(command.args(["append", "-"]), &receipt).expect_success()
        })
    }
}
