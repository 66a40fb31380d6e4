//! Records everything that a replica has exposed to clients, and checks that it still holds after a fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use counterfoil_log::{ADMIN_TOKEN_FILE, AppendResult, OWNER_KEY_FILE, POLICY_FILE, Replica};
use counterfoil_tests::faulty_disk::FaultyDisk;
use counterfoil_verify::{
    Head, Policy,
    merkle::{self, Frontier},
};

use crate::support::{audit_disk, build_receipt, format_body, read_leaves};

/// What a client saves from the first successful start.
struct Credentials {
    policy: Policy,
    admin_token: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq)]
struct Placement {
    origin: Arc<str>,
    index: u64,
}

#[derive(Default)]
pub struct InvariantChecker {
    credentials: Option<Credentials>,
    /// By receipt number.
    acknowledged_placements: BTreeMap<u32, Placement>,
    /// The signed heads that a client could have seen, by origin.
    published_heads: BTreeMap<String, BTreeSet<Head>>,
}

impl InvariantChecker {
    pub fn record_start(&mut self, replica: &Replica) {
        let read_file = |name| {
            let content = replica.directory().read(name).unwrap();
            content.unwrap_or_else(|| panic!("{name} is missing after a successful start"))
        };
        assert!(!read_file(OWNER_KEY_FILE).is_empty());
        if self.credentials.is_none() {
            let policy = String::from_utf8(read_file(POLICY_FILE)).unwrap().parse().unwrap();
            self.credentials = Some(Credentials { policy, admin_token: read_file(ADMIN_TOKEN_FILE) });
        }
    }

    /// Records the `results` of appending `numbers`. Each must be signed, and must agree with any earlier result.
    pub fn record_append(&mut self, replica: &Replica, numbers: Range<u32>, results: Vec<AppendResult>) {
        for (number, AppendResult { origin, index, is_duplicate }) in numbers.zip(results) {
            let signed_head = replica.store().list_branches(&origin)[0].signed_head();
            let is_signed = signed_head.is_some_and(|signed| index < signed.head.size);
            assert!(is_signed, "no signed head covers receipt {number}");
            let placement = Placement { origin, index };
            let previous_placement = self.acknowledged_placements.insert(number, placement.clone());
            if let Some(previous_placement) = previous_placement {
                assert_eq!(placement, previous_placement, "receipt {number} was acknowledged at two placements");
                assert!(is_duplicate, "receipt {number} was not reported as a duplicate");
            }
        }
    }

    pub fn record_heads(&mut self, replica: &Replica) {
        for checkpoint in replica.store().list_heads() {
            self.published_heads.entry(checkpoint.origin).or_default().insert(checkpoint.head);
        }
    }

    /// Audits `disk` without recovery. Its heads count as published, because a reader or a backup can see them.
    pub fn audit_disk(&mut self, disk: &FaultyDisk) {
        let Some(credentials) = &self.credentials else { return };
        let report = audit_disk(disk, &credentials.policy);
        assert!(report.problems.is_empty() && report.forks.is_empty(), "{report:#?}");
        for feed in report.feeds {
            self.published_heads.entry(feed.origin).or_default().insert(feed.head);
        }
    }

    /// Checks a started `replica` against all that was recorded, without appending to it.
    pub fn check_replica(&self, replica: &Replica) {
        for feed in replica.store().list_feeds() {
            assert_eq!(feed.list_corruptions(), [], "an incomplete write was reported as corruption");
        }
        self.check_heads(replica);
        self.check_placements(replica);
        self.check_credentials(replica);
    }

    fn check_heads(&self, replica: &Replica) {
        for (origin, published_heads) in &self.published_heads {
            let feed = replica.store().list_branches(origin).pop().expect("a feed with a published head must exist");
            let mut frontier = Frontier::default();
            let mut prefix_heads = BTreeSet::new();
            for leaf in read_leaves(&feed) {
                frontier.push(merkle::hash_leaf(&leaf));
                prefix_heads.insert(frontier.head());
            }
            assert_eq!(published_heads.difference(&prefix_heads).next(), None, "a head of {origin} was rolled back");
            assert_eq!(feed.signed_head().map(|signed| signed.head), Some(frontier.head()));
        }
    }

    fn check_placements(&self, replica: &Replica) {
        for (&number, expected) in &self.acknowledged_placements {
            let entries = replica.store().find_placements(&build_receipt(number).id()).unwrap();
            let placements: Vec<_> = entries
                .iter()
                .map(|entry| Placement { origin: entry.feed.origin().clone(), index: entry.index })
                .collect();
            assert_eq!(placements, std::slice::from_ref(expected), "receipt {number} was lost, moved or logged twice");
            assert_eq!(entries[0].body(), format_body(number).as_bytes());
        }
    }

    fn check_credentials(&self, replica: &Replica) {
        let Some(Credentials { policy, admin_token }) = &self.credentials else { return };
        assert!(replica.authenticate_token(admin_token.trim_ascii()).is_some(), "the admin token was rejected");
        let Some(&number) = self.acknowledged_placements.keys().next() else { return };
        let entries = replica.store().find_placements(&build_receipt(number).id()).unwrap();
        let feed = &entries[0].feed;
        replica.cosign_head(feed, feed.signed_head().unwrap()).unwrap();
        let proof = replica.store().build_proof(&entries, true).unwrap().unwrap().proof;
        policy.verify(&proof).expect("the proof must verify under the first policy");
    }
}
