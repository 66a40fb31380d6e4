//! The checks of one monitor round.
//!
//! An alert's `detail` is part of its identity in the state file. Rewording one makes the webhook receive it again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use counterfoil_api::now;
use counterfoil_client::{ErrorKind, QueryOptions, blocking::Client};
use counterfoil_log::audit::{HeadMatch, match_head};
use counterfoil_verify::{
    self as verify, Head, Policy, SignedCheckpoint, leaf::Time, merkle::Frontier, query::Query, roster::Roster,
    tile::TiledLog,
};

use super::{
    alert::{Alert, AlertKind},
    state::MonitorState,
};
use crate::{Error, Result, freshness::compute_cutoff, tiles::read_tile};

/// A checkpoint, and the replica that served it in this round.
struct ServedCheckpoint<'a> {
    checkpoint: SignedCheckpoint,
    replica: &'a Client,
}

/// One round in progress. It updates its own copy of the state.
pub(super) struct Inspection<'a> {
    policy: &'a Policy,
    allowed_forks: &'a [String],
    format_error: fn(Error) -> String,
    state: MonitorState,
    alerts: BTreeSet<Alert>,
    /// By origin.
    served_checkpoints: BTreeMap<String, Vec<ServedCheckpoint<'a>>>,
}

impl<'a> Inspection<'a> {
    pub fn new(
        policy: &'a Policy,
        allowed_forks: &'a [String],
        format_error: fn(Error) -> String,
        state: MonitorState,
    ) -> Self {
        Self {
            policy,
            allowed_forks,
            format_error,
            state,
            alerts: BTreeSet::new(),
            served_checkpoints: BTreeMap::new(),
        }
    }

    /// Runs every check, and returns the alerts and the updated state.
    pub fn inspect_cluster(
        mut self,
        replicas: &'a [Client],
        max_age: Duration,
        query: &Query,
    ) -> (BTreeSet<Alert>, MonitorState) {
        for replica in replicas {
            if let Err(error) = self.inspect_replica(replica) {
                self.raise_replica_alert(replica, error);
            }
        }
        // The cutoff precedes the consistency checks, so that their duration cannot make a feed stale.
        let cutoff = compute_cutoff(max_age);
        for (origin, served) in std::mem::take(&mut self.served_checkpoints) {
            let Some(largest) = served.iter().max_by_key(|served| served.checkpoint.head().size) else { continue };
            if let Err(error) = self.check_consistency(&origin, largest, &served) {
                self.raise_replica_alert(largest.replica, error);
            }
        }
        self.check_freshness(cutoff);
        if !query.is_empty() {
            self.match_receipts_on_any_replica(replicas, query);
        }
        (self.alerts, self.state)
    }

    fn is_fork_allowed(&self, origin: &str) -> bool {
        self.allowed_forks.iter().any(|allowed| allowed == origin)
    }

    fn raise_alert(&mut self, kind: AlertKind, subject: &str, detail: impl Into<String>) {
        if kind == AlertKind::Fork && self.is_fork_allowed(subject) {
            return;
        }
        self.alerts.insert(Alert { kind, subject: subject.into(), detail: detail.into() });
    }

    fn raise_replica_alert(&mut self, replica: &Client, error: Error) {
        let kind = match error.kind() {
            ErrorKind::VerificationFailed => AlertKind::BadEvidence,
            _ => AlertKind::Unreachable,
        };
        self.raise_alert(kind, replica.url(), (self.format_error)(error));
    }

    /// Verifies a replica's checkpoints and collects them. Checks that it holds no fork and has not rolled back.
    fn inspect_replica(&mut self, replica: &'a Client) -> Result<()> {
        let checkpoints = replica.get_checkpoints()?.checkpoints;
        let roster = replica.get_roster()?;
        // A feed that is never served becomes stale like any other.
        for origin in roster.get_expected_origins(self.policy) {
            if checkpoints.iter().all(|checkpoint| checkpoint.origin() != origin) {
                self.state.fresh_at.entry(origin.into()).or_insert_with(now);
            }
        }

        let mut sizes = BTreeMap::<String, u64>::new();
        for checkpoint in checkpoints {
            self.record_freshness(&roster, &checkpoint)?;
            let origin = checkpoint.origin().to_owned();
            if sizes.contains_key(&origin) {
                let detail = "a replica holds several branches of it; `counterfoil fork` gives the evidence";
                self.raise_alert(AlertKind::Fork, &origin, detail);
            }
            record_largest_size(&mut sizes, origin.clone(), checkpoint.head().size);
            self.served_checkpoints.entry(origin).or_default().push(ServedCheckpoint { checkpoint, replica });
        }
        self.check_rollbacks(replica.url(), sizes);
        Ok(())
    }

    /// Verifies `checkpoint`, and advances its feed's `fresh_at` to the time at which the quorum cosigned it.
    fn record_freshness(&mut self, roster: &Roster, checkpoint: &SignedCheckpoint) -> Result<()> {
        let origin = checkpoint.origin();
        let cosigned_at = match self.policy.verify_feed(roster, checkpoint) {
            Ok(verified) => Some(verified.cosigned_at.unwrap_or_else(now)),
            Err(error) if error.kind() == verify::ErrorKind::Incomplete => None,
            Err(source) => return Err(Error::InvalidCheckpoint { origin: origin.into(), source }),
        };
        // A checkpoint below the saved one is never fresh, so that a rollback shows even from a replica at a new URL.
        let saved = self.state.checkpoints.get(origin);
        let is_below_saved = saved.is_some_and(|saved| checkpoint.head().size < saved.head().size);
        let cosigned_at = cosigned_at.filter(|_| !is_below_saved);
        let is_closed = roster.is_feed_retired(origin) || self.is_fork_allowed(origin);

        let fresh_at = self.state.fresh_at.entry(origin.into()).or_insert_with(|| cosigned_at.unwrap_or_else(now));
        if is_closed {
            *fresh_at = now();
        } else if let Some(cosigned_at) = cosigned_at {
            *fresh_at = cosigned_at.max(*fresh_at);
        }
        Ok(())
    }

    /// Compares the `sizes` that the replica at `url` serves now with the largest that it has served, and updates those.
    fn check_rollbacks(&mut self, url: &str, sizes: BTreeMap<String, u64>) {
        let mut largest_sizes = self.state.served_sizes.remove(url).unwrap_or_default();
        for (origin, largest_size) in &largest_sizes {
            if sizes.get(origin).is_none_or(|size| size < largest_size) {
                let detail = format!("{url} has shown {largest_size} entries of it, and now shows fewer");
                self.raise_alert(AlertKind::Rollback, origin, detail);
            }
        }
        for (origin, size) in sizes {
            record_largest_size(&mut largest_sizes, origin, size);
        }
        self.state.served_sizes.insert(url.into(), largest_sizes);
    }

    /// Checks that `largest` extends the feed's saved checkpoint and all of `served`. If so, it becomes the saved one.
    fn check_consistency(
        &mut self,
        origin: &str,
        largest: &ServedCheckpoint,
        served: &[ServedCheckpoint],
    ) -> Result<()> {
        let branch_count = served.iter().filter(|other| other.replica.url() == largest.replica.url()).count();
        if branch_count > 1 {
            // `inspect_replica` has reported this fork.
            return Ok(());
        }
        let largest_head = largest.checkpoint.head();
        let checkpoints = served.iter().map(|other| &other.checkpoint).chain(self.state.checkpoints.get(origin));
        let other_heads: BTreeSet<_> =
            checkpoints.map(SignedCheckpoint::head).filter(|head| *head != largest_head).collect();
        for other_head in other_heads {
            let branches = [(largest, largest_head.size)];
            match match_head(&other_head, branches, |branch| branch.compute_head(other_head.size).map(Some))? {
                HeadMatch::Found(_) => {}
                // The replica may only be lagging. A rollback and a lag that lasts have alerts of their own.
                HeadMatch::TooShort => return Ok(()),
                HeadMatch::Diverged => {
                    let size = other_head.size;
                    let detail = format!("its key signed two histories that differ within the first {size} entries");
                    self.raise_alert(AlertKind::Fork, origin, detail);
                    return Ok(());
                }
            }
        }
        self.state.checkpoints.insert(origin.into(), largest.checkpoint.clone());
        Ok(())
    }

    fn check_freshness(&mut self, cutoff: Time) {
        for (origin, fresh_at) in self.state.fresh_at.clone() {
            if fresh_at < cutoff {
                let detail = format!("no replica has shown its head with the quorum's cosignatures since {fresh_at}");
                self.raise_alert(AlertKind::Stale, &origin, detail);
            }
        }
    }

    /// Tries each replica until one succeeds. If none does, the last one's error raises an alert.
    fn match_receipts_on_any_replica(&mut self, replicas: &[Client], query: &Query) {
        let mut last_failure = None;
        for replica in replicas {
            match self.match_receipts(replica, query) {
                Ok(()) => return,
                Err(error) => last_failure = Some((replica, error)),
            }
        }
        if let Some((replica, error)) = last_failure {
            self.raise_replica_alert(replica, error);
        }
    }

    /// Raises an alert for each match that has arrived since the previous round. The first round only records the heads.
    fn match_receipts(&mut self, replica: &Client, query: &Query) -> Result<()> {
        if self.state.matched_heads.is_none() {
            self.state.matched_heads = Some(replica.get_heads(&QueryOptions::default())?.as_of);
            return Ok(());
        }
        let options = QueryOptions { since: self.state.matched_heads.clone(), ..QueryOptions::new(query.clone()) };
        for page in replica.query_pages(&options) {
            let page = page?;
            for logged in &page.receipts {
                let detail = "a receipt that matches the filters was logged";
                self.raise_alert(AlertKind::Match, &logged.id.to_string(), detail);
            }
            if page.next.is_none() {
                self.state.matched_heads = Some(page.coverage.as_of);
            }
        }
        Ok(())
    }
}

impl ServedCheckpoint<'_> {
    /// Computes the head that the feed had at `size`, from tiles that are verified against the checkpoint.
    fn compute_head(&self, size: u64) -> Result<Head> {
        let read_file = |path: &str| Ok(self.replica.get_feed_file(self.checkpoint.origin(), path)?.map(Vec::from));
        let mut log = TiledLog::open(self.checkpoint.head(), |tile| read_tile(read_file, tile))?;
        Ok(Frontier::from_nodes(&mut log, size)?.head())
    }
}

fn record_largest_size(sizes: &mut BTreeMap<String, u64>, origin: String, size: u64) {
    let largest_size = sizes.entry(origin).or_default();
    *largest_size = size.max(*largest_size);
}
