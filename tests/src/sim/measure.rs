//! Measures time and traffic on links of 1 ms and 1 Gbit/s. Byte counts cover framed messages, without TLS or TCP.

use std::time::Duration;

use counterfoil_gossip::ROUND_INTERVAL;

use super::Simulation;

/// Every cosignature is renewed once in this interval.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BATCH_RECEIPTS: u64 = 1000;

/// The number of bytes sent per replica.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TrafficStats {
    pub mean: f64,
    pub max: f64,
}

impl TrafficStats {
    /// Computes the statistics per round from `bytes_sent`, which has each replica's total over `round_count` rounds.
    fn compute(bytes_sent: &[u64], round_count: f64) -> Self {
        let total_bytes: u64 = bytes_sent.iter().sum();
        let max_bytes = bytes_sent.iter().copied().max().unwrap_or(0);
        Self { mean: total_bytes as f64 / bytes_sent.len() as f64 / round_count, max: max_bytes as f64 / round_count }
    }
}

/// The result of [`measure_scale`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ScaleMeasurement {
    pub replica_count: usize,
    /// The time from each replica writing one receipt until every replica has all of them, with a quorum.
    pub convergence_time: Duration,
    /// The traffic from those writes until the cluster is quiescent.
    pub convergence_traffic: TrafficStats,
    /// The traffic in one idle gossip round, averaged over a cosignature renewal interval.
    pub idle_round_traffic: TrafficStats,
}

/// The result of [`measure_partition_recovery`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PartitionRecoveryMeasurement {
    /// The bytes that all replicas sent from the end of the partition until they agreed.
    pub transferred_bytes: u64,
    /// The size of the missing entries in their writer's segments.
    pub missing_bytes: u64,
    pub recovery_time: Duration,
}

impl Simulation {
    /// Returns the number of bytes that each machine sends during `action`.
    pub fn measure_bytes_sent(&mut self, action: impl FnOnce(&mut Self)) -> Vec<u64> {
        let initial_counts: Vec<_> = self.machines.iter().map(|machine| machine.sent_traffic.bytes).collect();
        action(self);
        self.machines
            .iter()
            .zip(initial_counts)
            .map(|(machine, initial)| machine.sent_traffic.bytes - initial)
            .collect()
    }

    /// Appends `receipt_count` receipts on machine `index` in large batches. They are left out of the expected state,
    /// so that the invariant checks do not look up each one.
    pub fn append_bulk_receipts(&mut self, index: usize, receipt_count: u64) {
        let expected_count = self.machines[index].expected_state.receipts.len();
        for appended_count in (0..receipt_count).step_by(MAX_BATCH_RECEIPTS as usize) {
            let batch_size = MAX_BATCH_RECEIPTS.min(receipt_count - appended_count);
            let ids = self.append_receipts(index, batch_size as usize);
            assert!(!ids.is_empty(), "machine {index} does not accept writes");
        }
        self.machines[index].expected_state.receipts.truncate(expected_count);
    }

    /// Runs until the honest replicas agree, and returns the virtual time elapsed.
    #[track_caller]
    pub fn run_until_converged(&mut self) -> Duration {
        self.run_until("the replicas to agree", WAIT_TIMEOUT, |sim| sim.check_agreement().is_ok())
    }
}

/// Measures convergence and idle traffic in a fully connected cluster of `replica_count` replicas.
pub fn measure_scale(replica_count: usize) -> ScaleMeasurement {
    let mut sim = Simulation::new(0, replica_count);
    let mut convergence_time = Duration::ZERO;
    let convergence_bytes = sim.measure_bytes_sent(|sim| {
        for index in 0..replica_count {
            sim.append_bulk_receipts(index, 1);
        }
        convergence_time = sim.run_until_converged();
        sim.run_until_quiescent();
    });
    let idle_bytes = sim.measure_bytes_sent(|sim| sim.run_for(RENEWAL_INTERVAL));
    let idle_round_count = RENEWAL_INTERVAL.div_duration_f64(ROUND_INTERVAL);
    ScaleMeasurement {
        replica_count,
        convergence_time,
        convergence_traffic: TrafficStats::compute(&convergence_bytes, 1.0),
        idle_round_traffic: TrafficStats::compute(&idle_bytes, idle_round_count),
    }
}

/// Measures the recovery of one replica of three, which has `log_entries` receipts and was partitioned while
/// `missing_entries` more were written.
pub fn measure_partition_recovery(log_entries: u64, missing_entries: u64) -> PartitionRecoveryMeasurement {
    const ISOLATED_INDEX: usize = 2;
    let mut sim = Simulation::new(0, 3);
    sim.append_bulk_receipts(0, log_entries);
    sim.run_until_quiescent();
    sim.network.partition(&[0, 1], &[ISOLATED_INDEX]);

    let feed = sim.replica(0).get_own_feed().expect("machine 0 should have a feed");
    let get_feed_bytes = || feed.get_stored_bytes().expect("the feed's size should be readable");
    let initial_bytes = get_feed_bytes();
    sim.append_bulk_receipts(0, missing_entries);
    let missing_bytes = get_feed_bytes() - initial_bytes;
    sim.run_until("the partitioned links to time out", WAIT_TIMEOUT, |sim| !sim.network.has_open_link(ISOLATED_INDEX));

    sim.network.clear_faults();
    let mut recovery_time = Duration::ZERO;
    let bytes_sent = sim.measure_bytes_sent(|sim| recovery_time = sim.run_until_converged());
    PartitionRecoveryMeasurement { transferred_bytes: bytes_sent.iter().sum(), missing_bytes, recovery_time }
}
