//! Tracks the open dispatches: those whose outcome is not in the log yet.
//!
//! The broker keeps nothing on disk. Each dispatch record says which earlier dispatches were still open, so after a
//! crash the newest one determines how far back the log must be read.

use std::collections::{BTreeMap, BTreeSet};

use counterfoil_verify::{
    Hash,
    broker::{Status, Step},
};
use futures_util::TryStreamExt;
use parking_lot::Mutex;

use crate::{
    error::{Error, Result},
    journal::{Filter, Journal},
    record::{LoggedRecord, Record},
};

const MAX_OPEN_DISPATCHES: usize = 4096;
/// An open dispatch that is more than this many sequence numbers old goes in `also_open` and does not lower
/// `open_from`, so that one long lease does not lengthen recovery.
const RECOVERY_WINDOW: u64 = 1024;

/// Numbers and logs one broker's dispatches, and keeps each until its outcome is logged.
pub struct DispatchTracker {
    journal: Journal,
    state: Mutex<TrackerState>,
}

struct TrackerState {
    next_sequence: u64,
    open_sequences: BTreeSet<u64>,
    /// The open dispatches that no task is handling.
    deferred: Vec<UnresolvedDispatch>,
}

/// A `dispatched` record and its receipt id.
pub struct Dispatch {
    pub id: Hash,
    pub record: Record,
}

/// An open dispatch whose request is no longer running.
pub enum UnresolvedDispatch {
    /// Its outcome is not known.
    InDoubt(Dispatch),
    /// Its outcome is known, and appending this record has failed.
    UnloggedOutcome(Record),
}

impl Dispatch {
    /// Returns the `outcome` record of this dispatch.
    pub fn build_outcome_record(&self, status: Status, reason: Option<String>) -> Record {
        Record { outcome: Some(status), reason, ..self.record.build_successor(self.id, Step::Outcome) }
    }
}

impl DispatchTracker {
    /// Finds the dispatches that `broker_name` left open, and defers them. `writer` is the name of its token.
    pub async fn recover(journal: Journal, broker_name: &str, writer: &str) -> Result<Self> {
        let build_filters = |filter| [Filter::Broker(broker_name), Filter::Writer(writer), filter];
        let mut scan = RecoveryScan::default();
        let mut records = journal.scan_records(&build_filters(Filter::HasSequence))?;
        while let Some(logged) = records.try_next().await? {
            scan.add_record(logged);
            if scan.has_reached_open_from {
                break;
            }
        }
        let also_open = scan.newest_dispatch.as_ref().map(|newest| newest.also_open.clone());
        for sequence in also_open.unwrap_or_default() {
            for logged in journal.find_records(&build_filters(Filter::Sequence(sequence))).await? {
                scan.add_record(logged);
            }
        }
        Ok(Self { journal, state: Mutex::new(scan.into_state()) })
    }

    /// Numbers and logs a `dispatched` record. Unless this succeeds, the request must not be executed.
    pub async fn record_dispatch(&self, mut record: Record) -> Result<Dispatch> {
        let (id, acknowledgement) = {
            // The record is queued under the lock, so that the log has dispatches in sequence order.
            let mut state = self.state.lock();
            if state.open_sequences.len() >= MAX_OPEN_DISPATCHES {
                return Err(Error::TooManyOpenDispatches { limit: MAX_OPEN_DISPATCHES });
            }
            state.set_sequence_fields(&mut record);
            let queued = self.journal.enqueue_record(&record)?;
            state.open_next_sequence();
            queued
        };
        let dispatch = Dispatch { id, record };
        if let Err(error) = acknowledgement.await {
            // The record may have been logged despite the error, so it needs an outcome.
            let outcome = dispatch.build_outcome_record(Status::NotRun, Some(error.to_string()));
            self.defer(UnresolvedDispatch::UnloggedOutcome(outcome));
            return Err(error.into());
        }
        Ok(dispatch)
    }

    /// Logs an `outcome` record and returns its id. If that fails, it defers the record and returns `None`.
    pub async fn record_outcome(&self, outcome: Record) -> Option<Hash> {
        let Ok(id) = self.journal.append_record(&outcome).await else {
            self.defer(UnresolvedDispatch::UnloggedOutcome(outcome));
            return None;
        };
        if let Some(sequence) = outcome.sequence {
            self.state.lock().open_sequences.remove(&sequence);
        }
        Some(id)
    }

    /// Keeps `dispatch` for the next call of [`Self::take_deferred`].
    pub fn defer(&self, dispatch: UnresolvedDispatch) {
        self.state.lock().deferred.push(dispatch);
    }

    /// Returns the deferred dispatches. The caller must record the outcome of each, or defer it again.
    pub fn take_deferred(&self) -> Vec<UnresolvedDispatch> {
        std::mem::take(&mut self.state.lock().deferred)
    }
}

impl TrackerState {
    /// Gives `record` the next sequence number, and the earlier ones that are still open.
    fn set_sequence_fields(&self, record: &mut Record) {
        let sequence = self.next_sequence;
        let window_start = sequence.saturating_sub(RECOVERY_WINDOW);
        record.sequence = Some(sequence);
        record.open_from = Some(self.open_sequences.range(window_start..).next().copied().unwrap_or(sequence));
        record.also_open = self.open_sequences.range(..window_start).copied().collect();
    }

    fn open_next_sequence(&mut self) {
        self.open_sequences.insert(self.next_sequence);
        self.next_sequence += 1;
    }
}

/// The dispatches and outcomes that recovery has read, starting with the newest.
#[derive(Default)]
struct RecoveryScan {
    dispatches: BTreeMap<u64, Dispatch>,
    resolved_sequences: BTreeSet<u64>,
    newest_dispatch: Option<Record>,
    /// Whether the scan has read a dispatch at or below the `open_from` of `newest_dispatch`.
    has_reached_open_from: bool,
}

impl RecoveryScan {
    fn add_record(&mut self, LoggedRecord { id, record, .. }: LoggedRecord) {
        match record.step {
            Step::Dispatched => {
                let newest = self.newest_dispatch.get_or_insert_with(|| record.clone());
                self.has_reached_open_from |= record.sequence <= newest.open_from;
                if let Some(sequence) = record.sequence {
                    self.dispatches.insert(sequence, Dispatch { id, record });
                }
            }
            Step::Outcome => self.resolved_sequences.extend(record.sequence),
            _ => {}
        }
    }

    fn into_state(mut self) -> TrackerState {
        let last_sequence = self.dispatches.keys().chain(&self.resolved_sequences).max();
        let next_sequence = last_sequence.map_or(0, |sequence| sequence + 1);
        self.dispatches.retain(|sequence, _| !self.resolved_sequences.contains(sequence));
        TrackerState {
            next_sequence,
            open_sequences: self.dispatches.keys().copied().collect(),
            deferred: self.dispatches.into_values().map(UnresolvedDispatch::InDoubt).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_logged_record(step: Step, sequence: u64, open_from: Option<u64>) -> LoggedRecord {
        let record = Record { sequence: Some(sequence), open_from, ..Record::new(step) };
        LoggedRecord { id: Hash::default(), writer: "broker".into(), record }
    }

    #[test]
    fn an_old_open_dispatch_is_listed_separately() {
        let state = TrackerState { next_sequence: 2000, open_sequences: [5, 975, 976, 1999].into(), deferred: vec![] };
        let mut record = Record::new(Step::Dispatched);
        state.set_sequence_fields(&mut record);
        assert_eq!(record.sequence, Some(2000));
        assert_eq!(record.open_from, Some(976));
        assert_eq!(record.also_open, [5, 975]);
    }

    #[test]
    fn recovery_reads_back_to_the_open_from_of_the_newest_dispatch() {
        let mut scan = RecoveryScan::default();
        scan.add_record(create_logged_record(Step::Outcome, 10, None));
        scan.add_record(create_logged_record(Step::Dispatched, 9, Some(7)));
        scan.add_record(create_logged_record(Step::Outcome, 8, None));
        scan.add_record(create_logged_record(Step::Dispatched, 8, Some(8)));
        assert!(!scan.has_reached_open_from);
        scan.add_record(create_logged_record(Step::Dispatched, 7, Some(3)));
        assert!(scan.has_reached_open_from);

        let state = scan.into_state();
        assert_eq!(state.next_sequence, 11);
        assert_eq!(state.open_sequences, [7, 9].into());
        assert_eq!(state.deferred.len(), 2);
    }
}
