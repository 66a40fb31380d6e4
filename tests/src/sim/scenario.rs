//! One random run: writes and faults, then recovery, then the invariant checks.
//!
//! Faults are limited to those under which the product's guarantees apply. At most one machine is restored from
//! backups, one has its disk corrupted, one is Byzantine and one is retired. Any machine may crash. A majority of the
//! witnesses stays honest.

use std::{collections::BTreeMap, time::Duration};

use counterfoil_log::StoreLimits;
use counterfoil_verify::{Hash, record::Role};
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use super::{Backup, ByzantineFault, Simulation, StopMode};

const STEP_COUNT: usize = 120;
const MAX_MACHINES: usize = 7;
/// The machine that is backed up, restored and cloned.
const RESTORED_INDEX: usize = 1;
/// The delay after each step is less than one of these limits, chosen at random.
const STEP_DELAY_LIMITS_MILLIS: [u64; 4] = [2, 100, 400, 1000];
const MAX_CLOCK_SKEW_MILLIS: i64 = 3_600_000;
/// Time for the last messages of a stopped Byzantine machine to arrive.
const DRAIN_DELAY: Duration = Duration::from_secs(2);

/// The summary of a run that passed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScenarioReport {
    pub trace_hash: u64,
    pub superroot: Hash,
    /// The number of events by name, so that a test can check that each kind of fault occurred.
    pub event_counts: BTreeMap<&'static str, usize>,
}

struct Scenario {
    sim: Simulation,
    rng: StdRng,
    /// The latest backup of machine [`RESTORED_INDEX`].
    backup: Option<Backup>,
    clone_indexes: Vec<usize>,
    /// The machine whose segments are corrupted.
    corrupted_index: usize,
    byzantine_index: Option<usize>,
    /// The machine that is to be retired, until it has been.
    retiring_index: Option<usize>,
    rotated_indexes: Vec<usize>,
    event_counts: BTreeMap<&'static str, usize>,
}

/// Runs the scenario for `seed`, and panics if an invariant fails. Prints each step if `COUNTERFOIL_NARRATE` is set.
pub fn run_scenario(seed: u64) -> ScenarioReport {
    let is_verbose = std::env::var_os("COUNTERFOIL_NARRATE").is_some();
    let mut scenario = Scenario::new(seed);
    for _ in 0..STEP_COUNT {
        let index = scenario.rng.random_range(0..scenario.sim.machines.len());
        if let Some(event_name) = scenario.run_step(index) {
            *scenario.event_counts.entry(event_name).or_default() += 1;
            if is_verbose {
                let now = scenario.sim.now();
                eprintln!("{now:?} {event_name} (selected machine {index}; restores use machine {RESTORED_INDEX})");
            }
        }
        let delay_limit = *STEP_DELAY_LIMITS_MILLIS.choose(&mut scenario.rng).expect("the array is not empty");
        let delay = Duration::from_millis(scenario.rng.random_range(0..delay_limit));
        scenario.sim.run_for(delay);
    }
    scenario.recover_and_verify()
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(!seed);
        let witness_count = if rng.random_bool(0.7) { 3 } else { 5 };
        let limits = StoreLimits { segment_entries: rng.random_range(8..64), ..StoreLimits::default() };
        let mut sim = Simulation::with_limits(seed, witness_count, limits);

        // One of five witnesses may be Byzantine. With three, the Byzantine machine is an additional writer.
        let has_byzantine_machine = rng.random_bool(0.5);
        let byzantine_index = match (has_byzantine_machine, witness_count) {
            (false, _) => None,
            (true, 3) => Some(sim.add_replica(0, Role::Writer).expect("machine 0 should accept the join")),
            (true, _) => Some(witness_count - 1),
        };
        sim.run_until_quiescent();
        if let Some(index) = byzantine_index {
            let fault_count = rng.random_range(1..6);
            let faults: Vec<_> = ByzantineFault::all().sample(&mut rng, fault_count).copied().collect();
            sim.set_byzantine_faults(index, &faults);
        }

        let retiring_index = rng.random_bool(0.25).then_some(2);
        let corrupted_index = if retiring_index.is_none() && rng.random() { 2 } else { 0 };
        sim.machines[corrupted_index].is_scrub_enabled = true;
        Self {
            sim,
            rng,
            backup: None,
            clone_indexes: Vec::new(),
            corrupted_index,
            byzantine_index,
            retiring_index,
            rotated_indexes: Vec::new(),
            event_counts: BTreeMap::new(),
        }
    }

    /// Performs one random action, on machine `index` if the action can apply to any machine. Returns the event's
    /// name, or `None` if there is no event to count.
    fn run_step(&mut self, index: usize) -> Option<&'static str> {
        let other_index = self.rng.random_range(0..self.sim.machines.len());
        self.sim.record_heads(index);
        // The width of each range is the action's probability in percent.
        match self.rng.random_range(0..100) {
            0..30 => {
                let receipt_count = self.rng.random_range(1..6);
                self.append_receipts(index, receipt_count)
            }
            30..36 => self.append_receipts(RESTORED_INDEX, 2),
            36..44 => {
                self.sim.collect_proof(index, other_index);
                None
            }
            44..58 => Some(self.change_network_faults(index, other_index)),
            58..70 => self.start_stopped_machine(),
            70..79 => self.crash_machine(index),
            79..81 => {
                let skew_millis = self.rng.random_range(-MAX_CLOCK_SKEW_MILLIS..MAX_CLOCK_SKEW_MILLIS);
                self.sim.machines[index].set_clock_skew(skew_millis);
                Some("clock skew")
            }
            81..88 => Some(self.run_backup_action()),
            88..91 => self.flip_segment_bit(),
            91..93 => self.rotate_key(index),
            93..95 => self.retire_replica(),
            95..99 => {
                self.sim.equivocate(self.byzantine_index?);
                Some("equivocation")
            }
            _ => self.add_writer(),
        }
    }

    fn can_add_machine(&self) -> bool {
        self.sim.machines.len() < MAX_MACHINES
    }

    fn append_receipts(&mut self, index: usize, receipt_count: usize) -> Option<&'static str> {
        let ids = self.sim.append_receipts(index, receipt_count);
        (!ids.is_empty()).then_some("write")
    }

    fn change_network_faults(&mut self, index: usize, other_index: usize) -> &'static str {
        let mut peer_indexes: Vec<_> = (0..self.sim.machines.len()).filter(|peer_index| *peer_index != index).collect();
        peer_indexes.shuffle(&mut self.rng);
        let (first_group, second_group) = peer_indexes.split_at(peer_indexes.len() / 2);
        let network = &mut self.sim.network;
        match self.rng.random_range(0..11) {
            0 => {
                network.partition(&[&[index], first_group].concat(), second_group);
                "partition"
            }
            1 | 2 => {
                network.partition(&[RESTORED_INDEX], &[&[index], first_group, second_group].concat());
                "isolation"
            }
            3 => {
                // The two groups can reach each other only through machine `index`.
                network.clear_faults();
                network.partition(first_group, second_group);
                "intermediary"
            }
            4 => {
                network.blocked_routes.insert((index, other_index));
                network.blocked_dials.extend(first_group.iter().map(|dialer_index| (*dialer_index, index)));
                "one-way link"
            }
            5 => {
                network.loss_rate = self.rng.random_range(0.02..0.4);
                "message loss"
            }
            6 => {
                network.jitter = Duration::from_millis(self.rng.random_range(10..1500));
                "jitter"
            }
            _ => {
                network.clear_faults();
                "network recovery"
            }
        }
    }

    fn start_stopped_machine(&mut self) -> Option<&'static str> {
        let machines = &self.sim.machines;
        let stopped_indexes: Vec<_> = (0..machines.len()).filter(|index| machines[*index].process.is_none()).collect();
        let index = *stopped_indexes.choose(&mut self.rng)?;
        self.sim.start_machine(index);
        Some("start")
    }

    fn crash_machine(&mut self, index: usize) -> Option<&'static str> {
        if !self.sim.machines[index].is_running() {
            return None;
        }
        let (mode, event_name) = match self.rng.random_range(0..3) {
            0 => (StopMode::Crash, "crash"),
            1 => (StopMode::PowerLoss, "power loss"),
            _ => {
                self.sim.machines[index].schedule_crash(self.rng.random_range(0..30));
                return Some("crash during a write");
            }
        };
        self.sim.stop_machine(index, mode);
        if self.rng.random() {
            self.sim.start_machine(index);
        }
        Some(event_name)
    }

    /// Backs up, clones or restores machine [`RESTORED_INDEX`].
    fn run_backup_action(&mut self) -> &'static str {
        let choice = self.rng.random_range(0..6);
        match (&self.backup, choice) {
            (None, _) | (_, 0) => {
                self.backup = Some(self.sim.create_backup(RESTORED_INDEX));
                "backup"
            }
            (_, 1) if self.can_add_machine() => {
                let clone_index = self.sim.clone_machine(RESTORED_INDEX);
                self.clone_indexes.push(clone_index);
                "clone"
            }
            (Some(backup), _) => {
                self.sim.restore_backup(RESTORED_INDEX, backup);
                "restore"
            }
        }
    }

    /// Rotates the key of machine `index`, at most once. A disk that has only the old key would be a retired replica,
    /// so a machine with clones is skipped, and a backup is discarded.
    fn rotate_key(&mut self, index: usize) -> Option<&'static str> {
        let is_restored = index == RESTORED_INDEX;
        let shares_key = self.clone_indexes.contains(&index) || (is_restored && !self.clone_indexes.is_empty());
        if shares_key
            || self.rotated_indexes.contains(&index)
            || self.sim.machines[index].is_excluded
            || self.retiring_index == Some(index)
        {
            return None;
        }
        self.rotated_indexes.push(index);
        if is_restored {
            self.backup = None;
        }
        // A command logged on another machine takes time to arrive. Meanwhile the old key writes past the kept heads.
        let writer_index = if is_restored || self.rng.random() { index } else { 0 };
        self.sim.rotate_key(index, writer_index).then_some("rotation")
    }

    fn retire_replica(&mut self) -> Option<&'static str> {
        let is_retired = self.sim.retire_replica(self.retiring_index?, 0);
        if !is_retired {
            return None;
        }
        self.retiring_index = None;
        Some("retirement")
    }

    fn add_writer(&mut self) -> Option<&'static str> {
        if !self.can_add_machine() {
            return None;
        }
        self.sim.add_replica(0, Role::Writer)?;
        Some("join")
    }

    /// Chooses an honest machine whose disk is never corrupted, restored or retired.
    fn choose_repair_source(&mut self) -> Option<usize> {
        let mut candidates = self.sim.list_honest_machines();
        candidates.retain(|&index| {
            index != self.corrupted_index
                && index != RESTORED_INDEX
                && !self.clone_indexes.contains(&index)
                && self.retiring_index != Some(index)
        });
        candidates.choose(&mut self.rng).copied()
    }

    /// Flips one bit in a segment on machine `corrupted_index`. It corrupts only entries that a repair source also
    /// stores, because others could not be repaired.
    fn flip_segment_bit(&mut self) -> Option<&'static str> {
        let source_index = self.choose_repair_source()?;
        let sim = &self.sim;
        let index = self.corrupted_index;
        if !sim.machines[index].is_running() {
            return None;
        }
        let is_own_feed = self.rng.random_bool(0.3);
        let feed = sim.replica(if is_own_feed { index } else { source_index }).get_own_feed()?;
        let local_branch = sim.store(index).list_branches(feed.origin()).pop()?;
        sim.store(source_index).find_branch_with_head(feed.origin(), &local_branch.head()).ok()??;

        let disk = &sim.machines[index].disk;
        let feed_directory = format!("{:.32}", Hash::digest(&**feed.origin()));
        let is_segment = |path: &str| path.contains(&feed_directory) && path.ends_with(".segment");
        let mut segment_paths: Vec<_> =
            disk.read_all_files().into_keys().filter(|path| path.to_str().is_some_and(is_segment)).collect();
        if is_own_feed {
            // Entries that the machine appends to its open segment later have no other copy yet.
            segment_paths.pop();
        }
        let segment_path = segment_paths.choose(&mut self.rng)?;
        disk.corrupt_file(segment_path, |bytes| {
            let bit_index = self.rng.random_range(0..bytes.len() * 8);
            bytes[bit_index / 8] ^= 1 << (bit_index % 8);
        });
        Some("bit flip")
    }

    /// Clears all faults, starts every machine, and asserts the invariants.
    fn recover_and_verify(self) -> ScenarioReport {
        let Self { mut sim, mut event_counts, byzantine_index, corrupted_index, .. } = self;
        sim.network.clear_faults();
        for index in 0..sim.machines.len() {
            if sim.machines[index].disk.has_crashed() {
                sim.stop_machine(index, StopMode::PowerLoss);
            }
            sim.machines[index].disk.clear_faults();
            sim.start_machine(index);
        }
        // Finish the current scrub pass, then run a full one, to detect corruption that nothing has read yet.
        for _ in 0..2 {
            while !sim.store(corrupted_index).scrub_next_segment() {}
        }
        // The honest machines must agree while the Byzantine one runs. They can stay idle only after it has stopped.
        sim.run_until_quiescent();
        if let Some(index) = byzantine_index {
            sim.stop_machine(index, StopMode::Crash);
            sim.run_for(DRAIN_DELAY);
        }
        sim.assert_invariants();

        let invalid_message_count = sim
            .list_honest_machines()
            .into_iter()
            .flat_map(|index| sim.machines[index].get_status().peers.into_values())
            .map(|peer| peer.invalid_message_count as usize)
            .sum();
        event_counts.insert("invalid message", invalid_message_count);
        event_counts.insert("fork", sim.store(0).list_forked_origins().len());
        event_counts.insert("proof", sim.history.proofs.len());
        ScenarioReport { trace_hash: sim.trace_hash(), superroot: sim.store(0).compute_superroot(), event_counts }
    }
}
