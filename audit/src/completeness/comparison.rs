//! Comparing a claimed result with the matches in the replayed feeds.

use std::collections::BTreeSet;

use counterfoil_api::{LoggedReceipt, Placement};
use counterfoil_log::audit::{AuditReport, HeadMatch, ReplayedFeed, match_replayed_head};
use counterfoil_verify::{
    Checkpoint,
    leaf::{LeafHeader, Time},
};

use super::{
    claim::ClaimedResult,
    matcher::{Match, Matcher},
};
use crate::replay::Replay;

/// A receipt that was logged this shortly before the query may not have reached the replica that responded.
const REPLICATION_DELAY_MS: u64 = 2000;
/// How many findings of one kind a report lists. The rest are counted.
const MAX_LISTED_FINDINGS: usize = 10;

/// A claimed result, and the replay that it is tested against. The replay must have found no problem.
pub(super) struct Comparison<'a> {
    claim: &'a ClaimedResult,
    report: AuditReport,
    /// In the order of `report.feeds`.
    feeds: Vec<ReplayedFeed>,
    /// For each feed, how many of its entries the claim's heads cover.
    covered_sizes: Vec<u64>,
    heads_only: bool,
}

impl<'a> Comparison<'a> {
    pub fn new(claim: &'a ClaimedResult, replay: Replay, heads_only: bool) -> Self {
        let Replay { report, feeds } = replay;
        Self { claim, report, covered_sizes: vec![0; feeds.len()], feeds, heads_only }
    }

    /// Adds every finding to the replay's report. An open feed that was last cosigned before `cutoff` is unconfirmed.
    pub fn compare_matches(mut self, matcher: Matcher, cutoff: Time) -> AuditReport {
        let Matcher { query, is_anchor_denied, mut matches, anchor_matches, .. } = matcher;
        self.check_claimed_heads();
        self.check_freshness(cutoff);

        // The anchor's `refs` count only if the replica should have had the anchor when it responded.
        let is_anchor_expected = anchor_matches.iter().any(|anchor| self.is_expected(anchor));
        matches.retain(|found| is_anchor_expected || !found.needs_anchor);
        self.check_omissions(&mut matches);
        self.check_unproved_receipts(&matches);

        let mut report = self.report;
        if is_anchor_denied && is_anchor_expected {
            let problem = "the replica denies having the receipt whose refs the query follows, but its feeds hold it";
            report.problems.push(problem.into());
        }
        let erased_count: u64 = report.feeds.iter().map(|feed| feed.erased_count).sum();
        if erased_count > 0 {
            let erased = format_count(erased_count, "entry", "entries");
            report.notes.push(format!("the owners have erased {erased}, which no query can search"));
        }
        if report.problems.is_empty() && report.unconfirmed.is_empty() {
            let receipts = format_count(self.claim.ids.len() as u64, "receipt", "receipts");
            let entries = format_count(report.entry_count, "entry", "entries");
            let as_of = if self.heads_only { "its heads".into() } else { self.claim.requested_at.to_string() };
            report.confirmed =
                Some(format!("the answer has {receipts}, and as of {as_of} no other of {entries} matches {query}"));
        }
        report
    }

    /// Checks that the feeds lead to the claim's heads, and sets `covered_sizes`.
    fn check_claimed_heads(&mut self) {
        for Checkpoint { origin, head } in &self.claim.heads {
            let coverage = format!("the answer covers {} entries of {origin}", head.size);
            match match_replayed_head(&self.feeds, origin, head) {
                HeadMatch::Found(feed_indexes) => {
                    for feed_index in feed_indexes {
                        self.covered_sizes[feed_index] = self.covered_sizes[feed_index].max(head.size);
                    }
                }
                HeadMatch::Diverged => {
                    self.report.problems.push(format!("{coverage}, which are not the ones that this replica holds"));
                }
                HeadMatch::TooShort => {
                    self.report.unconfirmed.push(format!("{coverage}, and this replica holds fewer"));
                    for (feed, covered_size) in self.report.feeds.iter().zip(&mut self.covered_sizes) {
                        if feed.origin == *origin {
                            *covered_size = feed.head.size;
                        }
                    }
                }
            }
        }
    }

    /// A server can hide the end of an open feed only by serving an old checkpoint, whose cosignatures nobody renews.
    fn check_freshness(&mut self, cutoff: Time) {
        for feed in &self.report.feeds {
            if !feed.is_closed && feed.cosigned_at.is_none_or(|cosigned_at| cosigned_at < cutoff) {
                let origin = &feed.origin;
                let reason = format!("the quorum has not cosigned {origin} since {cutoff}, so it may have grown since");
                self.report.unconfirmed.push(reason);
            }
        }
    }

    fn is_covered(&self, found: &Match) -> bool {
        found.entry_index < self.covered_sizes[found.feed_index]
    }

    /// Returns true if the replica should have had this placement when it responded.
    fn is_expected(&self, found: &Match) -> bool {
        if self.is_covered(found) {
            return true;
        }
        let feed = &self.report.feeds[found.feed_index];
        let precedes_query = found.time.0.saturating_add(REPLICATION_DELAY_MS) < self.claim.requested_at.0;
        // The uncosigned end of a closed feed will never be provable.
        let is_provable = !feed.is_closed || found.entry_index < feed.cosigned_size;
        !self.heads_only && precedes_query && is_provable
    }

    /// Reports each matching receipt that the claim lacks, once.
    fn check_omissions(&mut self, matches: &mut [Match]) {
        // A receipt is evaluated at its first placement in this order, so an expected placement must come first.
        matches.sort_by_key(|found| (!self.is_expected(found), found.time));
        let mut seen_ids = self.claim.ids.clone();
        let mut omissions = Vec::new();
        let mut later_count = 0;
        for found in &*matches {
            let is_new_id = seen_ids.insert(found.id);
            if !is_new_id {
                continue;
            }
            if !self.is_expected(found) {
                later_count += 1;
                continue;
            }
            let Match { id, entry_index, time, .. } = found;
            let origin = &self.report.feeds[found.feed_index].origin;
            let placement = format!("entry {entry_index} of {origin}, logged at {time}");
            omissions.push(if self.is_covered(found) {
                format!("the answer leaves out {id}: {placement}")
            } else {
                format!("the answer's heads stop short of {id}: {placement}, before the question was asked")
            });
        }
        self.report.problems.extend(truncate_findings(omissions));
        if later_count > 0 {
            let receipts = format_count(later_count, "more receipt", "more receipts");
            self.report.notes.push(format!("{receipts} matched after the answer's heads"));
        }
    }

    /// Checks that each receipt without a proof is logged at every one of its placements that the query selects.
    fn check_unproved_receipts(&mut self, matches: &[Match]) {
        let logged_placements: BTreeSet<_> = matches
            .iter()
            .map(|found| {
                let origin = self.report.feeds[found.feed_index].origin.as_str();
                (found.id, origin, found.entry_index, found.time, &*found.writer)
            })
            .collect();
        let mut problems = Vec::new();
        let mut unconfirmed = Vec::new();
        for LoggedReceipt { id, placements, .. } in &self.claim.unproved_receipts {
            let selected: Vec<_> = placements.iter().filter(|placement| self.is_selected(placement)).collect();
            let unmatched: Vec<_> = selected
                .iter()
                .filter(|Placement { origin, index, time, writer, .. }| {
                    !logged_placements.contains(&(*id, origin, *index, *time, writer))
                })
                .collect();
            if selected.is_empty() || !unmatched.iter().all(|placement| self.is_uncheckable(placement)) {
                problems.push(format!("the answer holds {id}, which is not logged or does not match as it says"));
            } else if !unmatched.is_empty() {
                unconfirmed
                    .push(format!("the placement given for {id} has been erased, or has not reached this replica"));
            }
        }
        self.report.problems.extend(truncate_findings(problems));
        self.report.unconfirmed.extend(truncate_findings(unconfirmed));
    }

    fn is_selected(&self, placement: &Placement) -> bool {
        let header = LeafHeader { kind: &placement.kind, time: placement.time, writer: &placement.writer };
        self.claim.query.matches_leaf_header(&header)
    }

    /// Returns true if, in every branch of its feed, the placement is erased, or is under the claim's heads but beyond
    /// what the replica holds. A placement in an unknown feed can be refuted.
    fn is_uncheckable(&self, placement: &Placement) -> bool {
        let Placement { origin, index, .. } = placement;
        let is_claimed = self.claim.heads.iter().any(|claimed| claimed.origin == *origin && *index < claimed.head.size);
        let mut branches =
            self.report.feeds.iter().zip(&self.feeds).filter(|(feed, _)| feed.origin == *origin).peekable();
        let is_known_feed = branches.peek().is_some();
        is_known_feed
            && branches.all(|(feed, replayed)| replayed.is_erased(*index) || (is_claimed && *index >= feed.head.size))
    }
}

/// Replaces the findings beyond [`MAX_LISTED_FINDINGS`] with one line that counts them.
fn truncate_findings(mut findings: Vec<String>) -> Vec<String> {
    let excess_count = findings.len().saturating_sub(MAX_LISTED_FINDINGS);
    if excess_count > 0 {
        findings.truncate(MAX_LISTED_FINDINGS);
        findings.push(format!("and {excess_count} more like that"));
    }
    findings
}

fn format_count(count: u64, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_beyond_the_limit_are_counted() {
        let findings: Vec<_> = (0..MAX_LISTED_FINDINGS + 3).map(|index| index.to_string()).collect();
        let listed = findings[..MAX_LISTED_FINDINGS].to_vec();
        assert_eq!(truncate_findings(listed.clone()), listed);

        let mut truncated = truncate_findings(findings);
        assert!(truncated.pop().unwrap().contains('3'));
        assert_eq!(truncated, listed);
    }
}
