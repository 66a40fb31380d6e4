//! A single-threaded cluster of real gossip nodes, replicas and stores, on in-memory disks and in virtual time.
//!
//! One seed determines a whole run, so a run can be replayed. [`run_scenario`] runs a random scenario and checks every
//! invariant. [`Simulation`] is for tests that script a scenario. [`measure_scale`] and [`measure_partition_recovery`]
//! measure time and traffic.

mod byzantine;
mod history;
mod invariants;
mod machine;
mod measure;
mod network;
mod operator;
mod scenario;

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash as _, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

pub use byzantine::{ByzantineFault, Forgery, forge_chunk};
use counterfoil_gossip::{Event, LinkId, Message, Transport};
use counterfoil_log::{Replica, Store, StoreLimits};
use counterfoil_verify::{Policy, SigningKey};
use history::ClusterHistory;
pub use machine::{Backup, Machine, StopMode};
pub use measure::{
    PartitionRecoveryMeasurement, ScaleMeasurement, TrafficStats, measure_partition_recovery, measure_scale,
};
pub use network::{Network, Traffic};
pub use operator::build_submission;
use rand::{SeedableRng, rngs::StdRng};
pub use scenario::{ScenarioReport, run_scenario};

use crate::faulty_disk::FaultyDisk;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// [`Simulation::run_until`] polls at the elapsed time divided by this, which keeps its result accurate to 5%.
const POLL_INTERVAL_DIVISOR: u32 = 20;

enum ScheduledEvent {
    /// A timer tick. It is ignored if the machine has restarted since boot number `boot_number`.
    Tick { index: usize, boot_number: u64 },
    /// The arrival of an encoded message, or of the link's close if `bytes` is `None`.
    Delivery { index: usize, link: LinkId, bytes: Option<Vec<u8>> },
}

/// A simulated cluster. A machine is identified by its index in `machines`, and machine 0 created the cluster.
pub struct Simulation {
    pub machines: Vec<Machine>,
    pub network: Network,
    /// The policy after the initial replicas joined.
    pub pinned_policy: Policy,
    /// The limits that a replica gets when it starts.
    pub limits: StoreLimits,
    rng: StdRng,
    owner_key: Option<SigningKey>,
    /// Virtual time, shared with the replicas' clocks.
    clock_micros: Arc<AtomicU64>,
    /// Pending events, by time and then by sequence number.
    event_queue: BTreeMap<(Duration, u64), ScheduledEvent>,
    last_sequence_number: u64,
    history: ClusterHistory,
    trace_hasher: DefaultHasher,
}

/// Collects a node's output while it handles one event. Messages sent after `disk` has crashed are dropped, because
/// the process is dead by then.
struct BufferedTransport<'a> {
    actions: Vec<LinkAction>,
    disk: &'a FaultyDisk,
}

enum LinkAction {
    Send(LinkId, Box<Message>),
    Close(LinkId),
}

impl Transport for BufferedTransport<'_> {
    fn send(&mut self, link: LinkId, message: &Message) {
        if !self.disk.has_crashed() {
            self.actions.push(LinkAction::Send(link, Box::new(message.clone())));
        }
    }

    fn close(&mut self, link: LinkId) {
        self.actions.push(LinkAction::Close(link));
    }
}

impl Simulation {
    /// Creates a quiescent cluster of `replica_count` replicas, of which the first seven are witnesses.
    pub fn new(seed: u64, replica_count: usize) -> Self {
        Self::with_limits(seed, replica_count, StoreLimits::default())
    }

    /// Like [`Self::new`], with `limits` for every store.
    pub fn with_limits(seed: u64, replica_count: usize, limits: StoreLimits) -> Self {
        let mut sim = Self {
            machines: Vec::new(),
            network: Network::default(),
            pinned_policy: Policy::default(),
            limits,
            rng: StdRng::seed_from_u64(seed),
            owner_key: None,
            clock_micros: Arc::default(),
            event_queue: BTreeMap::new(),
            last_sequence_number: 0,
            history: ClusterHistory::default(),
            trace_hasher: DefaultHasher::new(),
        };
        sim.bootstrap_cluster(replica_count);
        sim
    }

    /// Returns the virtual time since the start of the run.
    pub fn now(&self) -> Duration {
        Duration::from_micros(self.clock_micros.load(Ordering::Relaxed))
    }

    /// Returns the replica of machine `index`. Panics if the machine is stopped.
    #[track_caller]
    pub fn replica(&self, index: usize) -> &Arc<Replica> {
        let Some(process) = &self.machines[index].process else { panic!("machine {index} is stopped") };
        &process.replica
    }

    /// Returns the store of machine `index`. Panics if the machine is stopped.
    #[track_caller]
    pub fn store(&self, index: usize) -> &Store {
        self.replica(index).store()
    }

    /// Returns a hash of every message delivered so far, with its time, recipient and link.
    pub fn trace_hash(&self) -> u64 {
        self.trace_hasher.finish()
    }

    /// Advances virtual time by `duration`, and handles every event that is due.
    pub fn run_for(&mut self, duration: Duration) {
        let end_time = self.now() + duration;
        while let Some(entry) = self.event_queue.first_entry().filter(|entry| entry.key().0 <= end_time) {
            let ((time, _), event) = entry.remove_entry();
            self.set_time(time);
            match event {
                ScheduledEvent::Tick { index, boot_number } => self.handle_tick(index, boot_number),
                ScheduledEvent::Delivery { index, link, bytes } => {
                    (time, index, link, &bytes).hash(&mut self.trace_hasher);
                    self.deliver_message(index, link, bytes);
                }
            }
        }
        self.set_time(end_time);
    }

    /// Runs until `condition` is true, and returns the virtual time elapsed. Panics with `description` after `timeout`.
    #[track_caller]
    pub fn run_until(
        &mut self,
        description: &str,
        timeout: Duration,
        mut condition: impl FnMut(&Self) -> bool,
    ) -> Duration {
        let start_time = self.now();
        while !condition(self) {
            let elapsed = self.now() - start_time;
            assert!(elapsed < timeout, "timed out after {timeout:?} waiting for {description}");
            self.run_for((elapsed / POLL_INTERVAL_DIVISOR).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
        }
        self.now() - start_time
    }

    fn set_time(&self, time: Duration) {
        self.clock_micros.store(time.as_micros() as u64, Ordering::Relaxed);
    }

    fn schedule_event(&mut self, time: Duration, event: ScheduledEvent) {
        self.last_sequence_number += 1;
        self.event_queue.insert((time, self.last_sequence_number), event);
    }

    /// Passes `event` to the node of machine `index` and transmits its output. Returns the messages that it sent on
    /// external links, which lead to the test and not to a machine.
    fn dispatch_event(&mut self, index: usize, event: Event) -> Vec<Message> {
        let now = self.now();
        let Machine { process: Some(process), disk, .. } = &mut self.machines[index] else { return Vec::new() };
        let mut transport = BufferedTransport { actions: Vec::new(), disk };
        process.node.handle_event(now - process.started_at, event, &mut transport);

        let mut external_messages = Vec::new();
        for action in transport.actions {
            match action {
                LinkAction::Send(link, message) if self.network.is_external_link(link) => {
                    external_messages.push(*message);
                }
                LinkAction::Send(link, message) => self.send_message(index, link, *message),
                LinkAction::Close(link) => self.close_link(index, link),
            }
        }
        external_messages
    }
}
