//! Steps 2 and 3 of a ceremony: finds where the frozen epoch ends, and hands its signer's state to the next.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_api::ShardStatus;
use counterfoil_log::Feed;
use counterfoil_shard::{SYSTEM_WRITER, ceremony::FreezeFindings, group};
use counterfoil_verify::{
    Checkpoint, Hash, Head,
    roster::EpochFeed,
    shard::{Epoch, FencingToken},
};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{coordinator::FreezeOutcome, quarantine::Quarantine};
use crate::{
    context::ShardContext,
    error::{CeremonyError, ServiceError},
    history::HANDOVER_KIND,
    keys::format_key_id,
    member::LedgerReplica,
};

/// How long the coordinator waits for gossip to deliver the entries of the reported heads.
const SYNC_TIMEOUT: Duration = Duration::from_secs(3);
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(30);

/// What the coordinator knows after a freeze.
pub struct Inventory {
    pub context: Arc<ShardContext>,
    pub quarantine: Arc<Quarantine>,
    /// The epoch that was frozen.
    pub previous: EpochFeed,
    /// The shard's status before the freeze, which the owners read back.
    pub status: ShardStatus,
    pub freeze: FreezeOutcome,
    pub may_force: bool,
}

/// A head of the cut, and the local branch that contains it.
struct CutBranch {
    feed: Arc<Feed>,
    head: Head,
}

/// Where the frozen epoch ends.
#[derive(Default)]
struct Cut {
    /// Longest first, without any head that another is known to extend.
    heads: Vec<Head>,
    /// Those of `heads` that this replica holds.
    branches: Vec<CutBranch>,
}

impl Inventory {
    /// Fills in the fields of the drafted `epoch` that depend on the frozen one, and logs the hand-over. It blocks.
    pub fn complete_epoch(&self, mut epoch: Epoch) -> Result<Epoch, ServiceError> {
        let previous = self.previous.epoch();
        let previous_id = self.previous.record.id();
        let heads = self.collect_heads();
        self.wait_for_heads(&heads);
        let superseded_batches = self.quarantine.log_verdicts(&previous.shard)?;
        let without_verdict = superseded_batches.iter().filter(|batch| batch.verdict.is_none());
        let undrained_minter = self.freeze.undrained_minter_index.and_then(|index| previous.group.get(index));
        let findings = FreezeFindings {
            has_majority: self.freeze.has_majority,
            undrained_minter: undrained_minter.map(|minter| minter.name.clone()),
            missing_head_sizes: self.find_missing_head_sizes(&heads),
            batches_without_verdict: without_verdict.map(|batch| batch.batch).collect(),
        };
        epoch.unchecked = findings.check_preconditions(self.may_force)?;
        epoch.forced = !self.freeze.has_majority;
        epoch.previous = Some(previous_id);
        epoch.overrules = self.list_tip_ids().filter(|tip_id| *tip_id != previous_id).collect();

        let cut = self.reduce_to_cut(&heads)?;
        let cut_token = self.hand_over_signer(&mut epoch, &cut)?;
        epoch.epoch = previous.epoch.next();
        epoch.token = self.find_highest_token()?.max(cut_token).next();
        epoch.cut = cut.heads.iter().map(|head| Checkpoint { origin: self.origin().into(), head: *head }).collect();
        epoch.evidence = self.format_evidence(&epoch, superseded_batches.len());
        Ok(epoch)
    }

    fn origin(&self) -> &str {
        self.previous.key.name()
    }

    /// Returns the ids of the shard's leading record and of any that tie with it.
    fn list_tip_ids(&self) -> impl Iterator<Item = Hash> {
        self.status.rivals.iter().copied().chain([self.status.record])
    }

    /// Returns every non-empty head that may include a final batch.
    fn collect_heads(&self) -> BTreeSet<Head> {
        let mut heads = group::compute_cut(self.freeze.reports.iter());
        if !self.freeze.has_majority {
            // The entries that this replica holds may have been final, so they are kept rather than quarantined.
            heads.extend(self.context.store().list_branches(self.origin()).iter().map(|feed| feed.head()));
        }
        heads.retain(|head| head.size > 0);
        heads
    }

    /// Waits at most [`SYNC_TIMEOUT`] until this replica holds all of `heads`.
    fn wait_for_heads(&self, heads: &BTreeSet<Head>) {
        let deadline = Instant::now() + SYNC_TIMEOUT;
        while !self.find_missing_head_sizes(heads).is_empty() && Instant::now() < deadline {
            std::thread::sleep(SYNC_POLL_INTERVAL);
        }
    }

    fn find_missing_head_sizes(&self, heads: &BTreeSet<Head>) -> Vec<u64> {
        let is_stored = |head| matches!(self.context.store().find_branch_with_head(self.origin(), head), Ok(Some(_)));
        heads.iter().filter(|head| !is_stored(head)).map(|head| head.size).collect()
    }

    fn reduce_to_cut(&self, heads: &BTreeSet<Head>) -> Result<Cut, ServiceError> {
        let mut cut = Cut::default();
        for head in heads.iter().rev() {
            if cut.branches.iter().any(|longer| longer.feed.contains_head(head).unwrap_or(false)) {
                continue;
            }
            cut.heads.push(*head);
            if let Some(feed) = self.context.store().find_branch_with_head(self.origin(), head)? {
                cut.branches.push(CutBranch { feed, head: *head });
            }
        }
        Ok(cut)
    }

    /// Logs the signer's state at `cut`, and sets `epoch.state` to its hash. If no entry can be replayed, the previous
    /// epoch's own initial state is passed on. Returns the ledger's fencing token at the cut.
    fn hand_over_signer(&self, epoch: &mut Epoch, cut: &Cut) -> Result<FencingToken, ServiceError> {
        epoch.state = self.previous.epoch().state;
        // Of a fork's branches, clients got their responses from the one with the most final entries.
        let branch = cut
            .branches
            .iter()
            .max_by_key(|branch| (branch.feed.get_quorum_size(&self.previous.quorum), branch.head.size));
        let Some(CutBranch { feed, head }) = branch else { return Ok(FencingToken::default()) };
        let ledger = LedgerReplica::replay_to_size(&self.context.state_store, &self.previous, feed, head.size)?.ledger;
        let key_id = format_key_id(&epoch.key);
        if ledger.signer.is_key_used(&key_id, None) {
            return Err(CeremonyError::KeyUsedByPurpose { key_id }.into());
        }
        if ledger.size == 0 {
            return Ok(ledger.token);
        }
        let may_have_lost_entries =
            epoch.forced || cut.heads.len() > 1 || ledger.size < head.size || !epoch.overrules.is_empty();
        let state_json = ledger.signer.into_handover_json(may_have_lost_entries);
        epoch.state = Some(Hash::digest(&state_json));
        let body = RawValue::from_string(state_json)
            .map_err(|source| ServiceError::InvalidJson { subject: "the signer's state", source })?;
        self.context.replica.log_entry(HANDOVER_KIND, SYSTEM_WRITER, &body)?;
        self.context.notify_append();
        Ok(ledger.token)
    }

    /// Returns the highest token in the shard's status, and in the last entry of each branch of its tips' feeds.
    fn find_highest_token(&self) -> Result<FencingToken, ServiceError> {
        /// These entries are not validated. A token beyond `u32` is ignored, so that it cannot exhaust the tokens.
        #[derive(Deserialize)]
        struct EntryToken {
            token: u32,
        }
        let store = self.context.store();
        let metadata = store.metadata();
        let mut highest_token = self.status.token;
        for tip in self.list_tip_ids().filter_map(|tip_id| metadata.roster.get_epoch_feed_by_record(&tip_id)) {
            for feed in store.list_branches(tip.key.name()).iter().filter(|feed| feed.size() > 0) {
                let last_entry = store.read_entry(feed, feed.size() - 1)?;
                if let Ok(EntryToken { token }) = serde_json::from_slice(last_entry.body()) {
                    highest_token = highest_token.max(FencingToken(token.into()));
                }
            }
        }
        Ok(highest_token)
    }

    /// Returns the lines for steps 1 to 4 of the checklist, which become part of the signed record.
    fn format_evidence(&self, epoch: &Epoch, superseded_batch_count: usize) -> Vec<String> {
        let previous = self.previous.epoch();
        let frozen_members: BTreeSet<_> =
            self.freeze.reports.iter().map(|report| previous.group[report.vote.member_index].name.as_str()).collect();
        let frozen_names =
            if frozen_members.is_empty() { "nobody".into() } else { Vec::from_iter(frozen_members).join(", ") };
        let consequence = if epoch.forced { "That is no majority" } else { "No batch can become final" };
        let cut_size = epoch.cut.iter().map(|checkpoint| checkpoint.head.size).max().unwrap_or(0);
        let status = &self.status;
        vec![
            format!("Frozen at {} by {frozen_names}. {consequence}.", self.context.replica.now()),
            format!(
                "Applied: every batch up to entry {cut_size} of epoch {}. Any other is quarantined.",
                previous.epoch
            ),
            format!("Superseded batches: {superseded_batch_count}, each with its verdict."),
            format!(
                "Read back: epoch {}, token {}, since {}. Now epoch {}, token {}.",
                status.epoch, status.token, status.since, epoch.epoch, epoch.token
            ),
        ]
    }
}
