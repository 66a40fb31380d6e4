//! A simulated machine: a disk, a clock, and a process that drives the gossip node as the server does.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use counterfoil_gossip::{Event, GossipStatus, Node};
use counterfoil_log::{Replica, ReplicaOptions};
use counterfoil_verify::leaf::Time;
use rand::RngExt;

use super::{ByzantineFault, ScheduledEvent, Simulation, Traffic, history::ExpectedState};
use crate::faulty_disk::{DiskFault, FaultyDisk};

const TICK_INTERVAL: Duration = Duration::from_millis(50);
/// The number of ticks between writes of pending entries.
const PENDING_WRITE_TICKS: u64 = 2;
/// The number of ticks between rounds of store maintenance and dialing.
const MAINTENANCE_TICKS: u64 = 10;
/// The wall clock at the start of a run, in Unix milliseconds.
const START_TIME_MILLIS: u64 = 1_800_000_000_000;
/// A machine's URL is this prefix and its index.
const URL_PREFIX: &str = "sim://";

/// One machine of a [`Simulation`], running or stopped.
#[derive(Default)]
pub struct Machine {
    pub disk: FaultyDisk,
    pub sent_traffic: Traffic,
    /// The faults that it applies to outgoing messages. Empty for an honest machine.
    pub byzantine_faults: Vec<ByzantineFault>,
    /// Whether it scrubs one segment on each tick.
    pub is_scrub_enabled: bool,
    /// Whether the agreement checks skip it, because it is retired or Byzantine.
    pub is_excluded: bool,
    pub(super) process: Option<Process>,
    pub(super) expected_state: ExpectedState,
    clock_skew_millis: Arc<AtomicI64>,
    boot_count: u64,
}

/// The state that a machine loses when it stops.
pub(super) struct Process {
    pub replica: Arc<Replica>,
    pub node: Node,
    pub started_at: Duration,
    is_accepting_writes: bool,
    tick_count: u64,
}

/// A copy of a disk, and the state that it was expected to contain at that time.
#[derive(Clone)]
pub struct Backup {
    disk: FaultyDisk,
    expected_state: ExpectedState,
}

/// How a machine stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    /// The page cache survives, and peers see the links close.
    Crash,
    /// Unsynced data may be lost, and peers are not notified.
    PowerLoss,
}

impl Machine {
    /// Returns whether the machine has a process that has not crashed.
    pub fn is_running(&self) -> bool {
        self.process.is_some() && !self.disk.has_crashed()
    }

    /// Returns whether the replica has finished its startup check with its peers, and accepts writes.
    pub fn is_accepting_writes(&self) -> bool {
        self.is_running() && self.process.as_ref().is_some_and(|process| process.is_accepting_writes)
    }

    /// Returns the gossip node's status, which is empty if the machine is stopped.
    pub fn get_status(&self) -> GossipStatus {
        self.process.as_ref().map(|process| process.node.get_status()).unwrap_or_default()
    }

    /// Sets the offset of the machine's wall clock from virtual time.
    pub fn set_clock_skew(&self, milliseconds: i64) {
        self.clock_skew_millis.store(milliseconds, Ordering::Relaxed);
    }

    /// Makes the process complete `operation_count` more disk operations, and crash halfway through the next.
    pub fn schedule_crash(&self, operation_count: u64) {
        self.disk.inject_fault(self.disk.operation_count() + operation_count, DiskFault::Crash);
    }
}

impl Process {
    /// Does the server's background work for tick `tick_number`. Errors are ignored, because a later tick retries, and
    /// the invariant checks detect work that never succeeds.
    fn run_background_work(&mut self, index: usize, tick_number: u64, is_scrub_enabled: bool) {
        if !self.is_accepting_writes {
            if self.node.is_ready() {
                self.is_accepting_writes = self.replica.start(Some(&format_machine_url(index))).is_ok();
            }
            return;
        }
        if tick_number.is_multiple_of(PENDING_WRITE_TICKS) {
            while self.replica.write_pending_entries().unwrap_or(false) {}
        }
        if tick_number.is_multiple_of(MAINTENANCE_TICKS) {
            let _ = self.replica.store().run_maintenance();
        }
        if is_scrub_enabled {
            self.replica.store().scrub_next_segment();
        }
    }
}

pub(super) fn format_machine_url(index: usize) -> String {
    format!("{URL_PREFIX}{index}")
}

impl Simulation {
    /// Builds options with a new random seed, and a clock that reads virtual time plus `clock_skew_millis`.
    pub(super) fn build_replica_options(&mut self, clock_skew_millis: Arc<AtomicI64>) -> ReplicaOptions {
        let clock_micros = self.clock_micros.clone();
        let read_clock = move || {
            let millis = START_TIME_MILLIS + clock_micros.load(Ordering::Relaxed) / 1000;
            Time(millis.saturating_add_signed(clock_skew_millis.load(Ordering::Relaxed)))
        };
        let seed = self.rng.random::<[u8; 32]>().into();
        ReplicaOptions { limits: self.limits, seed, ..ReplicaOptions::new(read_clock) }
    }

    /// Opens a replica on a copy of the disk of machine `index`. The replica is not connected to the network.
    pub fn open_replica_copy(&mut self, index: usize) -> Replica {
        let options = self.build_replica_options(self.machines[index].clock_skew_millis.clone());
        let disk = self.machines[index].disk.simulate_restart();
        Replica::open(disk.replica_directory(), options)
            .unwrap_or_else(|error| panic!("cannot open a copy of machine {index}: {error}"))
    }

    /// Starts the process of machine `index`, unless it has one.
    pub fn start_machine(&mut self, index: usize) {
        if self.machines[index].process.is_some() {
            return;
        }
        let options = self.build_replica_options(self.machines[index].clock_skew_millis.clone());
        let started_at = self.now();
        let machine = &mut self.machines[index];
        let replica = Replica::open(machine.disk.replica_directory(), options)
            .unwrap_or_else(|error| panic!("cannot start machine {index}: {error}"));
        let replica = Arc::new(replica);
        let node = Node::new(replica.clone());
        machine.process = Some(Process { replica, node, started_at, is_accepting_writes: false, tick_count: 0 });
        machine.boot_count += 1;

        let boot_number = machine.boot_count;
        let first_tick_delay = Duration::from_micros(self.rng.random_range(0..TICK_INTERVAL.as_micros() as u64));
        self.schedule_event(started_at + first_tick_delay, ScheduledEvent::Tick { index, boot_number });
    }

    /// Stops the process of machine `index`.
    pub fn stop_machine(&mut self, index: usize, mode: StopMode) {
        self.record_heads(index);
        if mode == StopMode::Crash {
            for link in self.network.list_links(index) {
                self.close_link(index, link);
            }
        }
        self.network.drop_links(index);
        let machine = &mut self.machines[index];
        machine.process = None;
        machine.disk = match mode {
            StopMode::Crash => machine.disk.simulate_restart(),
            StopMode::PowerLoss => machine.disk.simulate_power_loss(&mut self.rng),
        };
    }

    /// Copies the disk of machine `index`, including its page cache.
    pub fn create_backup(&mut self, index: usize) -> Backup {
        self.record_heads(index);
        let machine = &self.machines[index];
        Backup { disk: machine.disk.simulate_restart(), expected_state: machine.expected_state.clone() }
    }

    /// Stops machine `index`, replaces its disk with a copy of `backup`, and starts it.
    pub fn restore_backup(&mut self, index: usize, backup: &Backup) {
        self.stop_machine(index, StopMode::Crash);
        self.machines[index].disk = backup.disk.simulate_restart();
        self.machines[index].expected_state = backup.expected_state.clone();
        self.start_machine(index);
        self.history.restored_witnesses.insert(self.replica(index).witness_key().name().into());
    }

    /// Starts a new machine on a copy of the disk of machine `index`, and returns the new machine's index.
    pub fn clone_machine(&mut self, index: usize) -> usize {
        let backup = self.create_backup(index);
        let clone_index = self.machines.len();
        self.machines.push(Machine::default());
        self.restore_backup(clone_index, &backup);
        clone_index
    }

    pub(super) fn handle_tick(&mut self, index: usize, boot_number: u64) {
        let machine = &mut self.machines[index];
        let Some(process) = &mut machine.process else { return };
        if machine.boot_count != boot_number {
            return;
        }
        if machine.disk.has_crashed() {
            let mode = if self.rng.random() { StopMode::Crash } else { StopMode::PowerLoss };
            self.stop_machine(index, mode);
            return;
        }
        let tick_number = process.tick_count;
        process.tick_count += 1;
        process.run_background_work(index, tick_number, machine.is_scrub_enabled);
        self.dispatch_event(index, Event::Tick);
        if tick_number.is_multiple_of(MAINTENANCE_TICKS) {
            self.close_idle_links(index);
            for target_index in list_dial_targets(self.replica(index), &self.machines[index].get_status()) {
                self.dial_machine(index, target_index);
            }
        }
        self.schedule_event(self.now() + TICK_INTERVAL, ScheduledEvent::Tick { index, boot_number });
    }
}

/// Returns the machines that the server would dial: the active members with no link, and the seeds if no peer is
/// connected.
fn list_dial_targets(replica: &Replica, status: &GossipStatus) -> BTreeSet<usize> {
    let metadata = replica.store().metadata();
    let own_key = replica.public_key();
    let mut urls = Vec::new();
    for member in metadata.roster.members().iter().filter(|member| member.is_active()) {
        let key = &member.keys.replica;
        let is_connected = status.peers.get(key).is_some_and(|peer| peer.is_connected);
        if *key != own_key && !is_connected {
            urls.extend(metadata.find_replica_address(key).map(String::from));
        }
    }
    if !status.peers.values().any(|peer| peer.is_connected) {
        urls.extend(replica.seed_urls());
    }
    urls.iter().filter_map(|url| url.strip_prefix(URL_PREFIX)?.parse().ok()).collect()
}
