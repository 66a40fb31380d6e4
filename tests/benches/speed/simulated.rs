//! Convergence time and gossip traffic of simulated clusters, in virtual time.

use counterfoil_tests::sim;

use crate::report::{format_milliseconds, print_row, print_table_header};

const MISSING_ENTRY_COUNT: u64 = 5000;

pub fn run_section() {
    print_table_header("Simulated");
    for replica_count in [3, 10, 100] {
        let measurement = sim::measure_scale(replica_count);
        let traffic = format!(
            "each sends {:.1} kB (worst {:.1}), then {:.0} B an idle round (worst {:.0})",
            measurement.convergence_traffic.mean / 1e3,
            measurement.convergence_traffic.max / 1e3,
            measurement.idle_round_traffic.mean,
            measurement.idle_round_traffic.max
        );
        print_row(
            format!("{replica_count} simulated replicas each log a receipt, then all agree and cosign"),
            format!("{}; {traffic}", format_milliseconds(measurement.convergence_time)),
        );
    }
    for log_size in [10_000, 100_000] {
        let measurement = sim::measure_partition_recovery(log_size, MISSING_ENTRY_COUNT);
        let ratio = measurement.transferred_bytes as f64 / measurement.missing_bytes as f64;
        print_row(
            format!("healing {MISSING_ENTRY_COUNT} entries of a log of {log_size}, simulated"),
            format!("{ratio:.3}× the missing bytes"),
        );
    }
}
