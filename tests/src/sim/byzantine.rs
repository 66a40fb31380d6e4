//! Byzantine members. Each is an honest node whose outgoing messages are altered.

use std::time::Duration;

use counterfoil_gossip::Message;
use counterfoil_log::{
    Chunk, CosignedHead, Replica, SignedHead,
    block::{self, Content, Entry},
};
use counterfoil_verify::{Hash, SigningKey, leaf::LeafHasher, merkle::Frontier};
use rand::{RngExt, seq::IndexedRandom};

use super::Simulation;

/// Just under a peer's initial fetch timeout.
const SLOW_RESPONSE_DELAY: Duration = Duration::from_millis(900);
const REPLAY_DELAY: Duration = Duration::from_millis(90);
/// How many entries a false head claims beyond the real one.
const FALSE_HEAD_EXTRA_ENTRIES: u64 = 1000;
/// The index of a byte within the big-endian timestamp that starts a cosignature.
const TIMESTAMP_BYTE_INDEX: usize = 3;

/// A way in which a Byzantine machine alters its messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ByzantineFault {
    /// Advertises its heads, and ignores fetch requests.
    WithholdEntries,
    /// Advertises heads that do not exist, and ignores fetch requests.
    AdvertiseFalseHeads,
    /// Sends one chunk at a time, each just before the timeout and marked as the last.
    DelayEntries,
    /// Responds with entries that the peer already has. With `advertises_more`, it claims that more follow.
    Replay { advertises_more: bool },
    /// Sends forged chunks.
    Forge(Forgery),
    /// Increases the timestamps of cosignatures.
    ForgeCosignatures,
}

/// A way to make a chunk invalid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Forgery {
    /// Replaces a body, and keeps the writer's signed head.
    Body,
    /// Replaces a body, and signs the matching head with another key.
    Head,
    /// Omits a body, and cites a tombstone that does not exist.
    FalseErasure,
    /// Swaps the last two entries.
    Reorder,
    /// Omits the last entry.
    DropLastEntry,
    /// Truncates the frames to half their length.
    TruncateBytes,
}

impl Forgery {
    pub const ALL: [Self; 6] =
        [Self::Body, Self::Head, Self::FalseErasure, Self::Reorder, Self::DropLastEntry, Self::TruncateBytes];
}

impl ByzantineFault {
    /// Returns every fault, with every value of its parameters.
    pub fn all() -> Vec<Self> {
        let mut faults = vec![
            Self::WithholdEntries,
            Self::AdvertiseFalseHeads,
            Self::DelayEntries,
            Self::ForgeCosignatures,
            Self::Replay { advertises_more: false },
            Self::Replay { advertises_more: true },
        ];
        faults.extend(Forgery::ALL.map(Self::Forge));
        faults
    }
}

/// Applies `forgery` to `chunk`, whose entries `forger` stores. Returns `None` if it does not apply to this chunk.
pub fn forge_chunk(forger: &Replica, chunk: &Chunk, forgery: Forgery) -> Option<Chunk> {
    let blocks = chunk.decode_blocks().ok()?;
    let mut entries = block::collect_entries(&blocks);
    let last_index = entries.len() - 1;
    match forgery {
        Forgery::Body | Forgery::Head => {
            entries[last_index].content = Content::Present { salt: [0; 16], body: br#"{"forged":true}"# };
        }
        Forgery::FalseErasure => {
            let commitment = entries[last_index].compute_commitment();
            entries[last_index].content = Content::Erased { commitment, tombstone: Hash::digest("no such tombstone") };
        }
        Forgery::Reorder => entries.swap(last_index.checked_sub(1)?, last_index),
        Forgery::DropLastEntry => entries.truncate(last_index),
        Forgery::TruncateBytes => {
            return Some(Chunk { frames: chunk.frames.slice(..chunk.frames.len() / 2), ..chunk.clone() });
        }
    }
    let signed_head = match forgery {
        Forgery::Head => forge_signed_head(forger, chunk, &entries)?,
        _ => chunk.signed_head,
    };
    let mut frames = Vec::new();
    block::encode_blocks(&mut frames, chunk.base.size, &entries, |_, _, _| {});
    Some(Chunk { signed_head, frames: frames.into(), ..chunk.clone() })
}

/// Computes the head that results from appending `entries` to `chunk.base`, and signs it with `forger`'s key.
fn forge_signed_head(forger: &Replica, chunk: &Chunk, entries: &[Entry<'_>]) -> Option<SignedHead> {
    let feed = forger.store().find_branch_with_head(&chunk.origin, &chunk.signed_head.head).ok()??;
    let base_blocks = feed.read_blocks(0..chunk.base.size).collect::<Result<Vec<_>, _>>().ok()?;
    let mut frontier = Frontier::default();
    let mut hasher = LeafHasher::default();
    for entry in block::collect_entries(&base_blocks).iter().chain(entries) {
        frontier.push(entry.compute_leaf_hash(&mut hasher));
    }
    let key = SigningKey::from_seed(&chunk.origin, forger.signing_key().seed()).ok()?;
    Some(SignedHead::sign(&key, frontier.head()))
}

/// Changes `chunk`'s base and head so that it claims to hold only entries that the requester already has.
fn rewind_chunk(sender: &Replica, chunk: &mut Chunk) -> Option<()> {
    let feed = sender.store().find_branch_with_head(&chunk.origin, &chunk.base).ok()??;
    let known_head = feed.list_cosigned_heads().into_iter().rfind(|cosigned| cosigned.size() <= chunk.base.size);
    chunk.signed_head = match known_head {
        Some(cosigned) => cosigned.signed_head,
        // The receiver does not verify the signature of a head that it already has, so any key works.
        None => SignedHead::sign(&sender.signing_key(), chunk.base),
    };
    chunk.base = feed.compute_head(0).ok()?;
    Some(())
}

fn postdate_cosignatures(checkpoints: &mut [CosignedHead]) {
    for cosignature in checkpoints.iter_mut().flat_map(|cosigned| &mut cosigned.cosignatures) {
        cosignature.bytes[TIMESTAMP_BYTE_INDEX] += 1;
    }
}

impl Simulation {
    /// Makes machine `index` apply one of `faults`, chosen at random, to each message that it sends.
    pub fn set_byzantine_faults(&mut self, index: usize, faults: &[ByzantineFault]) {
        let machine = &mut self.machines[index];
        machine.byzantine_faults = faults.into();
        machine.is_excluded = true;
    }

    /// Returns what machine `index` sends instead of `message`, and the extra delay. `None` drops the message.
    pub(super) fn apply_byzantine_fault(&mut self, index: usize, mut message: Message) -> Option<(Message, Duration)> {
        let fault = *self.machines[index].byzantine_faults.choose(&mut self.rng)?;
        let sender = self.replica(index).clone();
        let mut delay = Duration::ZERO;
        match (fault, &mut message) {
            (
                ByzantineFault::WithholdEntries | ByzantineFault::AdvertiseFalseHeads,
                Message::Entries { .. } | Message::NotFound { .. },
            ) => return None,
            (ByzantineFault::AdvertiseFalseHeads, Message::Digest(digest)) => *digest = Hash(self.rng.random()),
            (ByzantineFault::AdvertiseFalseHeads, Message::Summary { feeds, .. }) => {
                for feed in feeds {
                    feed.head.size += FALSE_HEAD_EXTRA_ENTRIES;
                }
            }
            (ByzantineFault::DelayEntries, Message::Entries { chunk, tip, .. }) => {
                *tip = chunk.signed_head.head;
                delay = SLOW_RESPONSE_DELAY;
            }
            (ByzantineFault::Replay { advertises_more }, Message::Entries { chunk, tip, .. }) => {
                rewind_chunk(&sender, chunk)?;
                if !advertises_more {
                    *tip = chunk.signed_head.head;
                }
                delay = REPLAY_DELAY;
            }
            (ByzantineFault::Forge(forgery), Message::Entries { chunk, .. }) => {
                **chunk = forge_chunk(&sender, chunk, forgery)?;
            }
            (
                ByzantineFault::ForgeCosignatures,
                Message::Entries { cosigned_checkpoints: checkpoints, .. } | Message::Cosignatures { checkpoints, .. },
            ) => postdate_cosignatures(checkpoints),
            _ => {}
        }
        Some((message, delay))
    }

    /// Makes machine `index` sign two different extensions of its feed, and push each to half of its links.
    pub fn equivocate(&mut self, index: usize) {
        self.machines[index].is_excluded = true;
        if !self.machines[index].is_accepting_writes() {
            return;
        }
        let Some(base_feed) = self.replica(index).get_own_feed() else { return };
        let links = self.network.list_links(index);
        for branch_index in 0..2 {
            let copy = self.open_replica_copy(index);
            copy.append_submissions(&[self.generate_receipts(1 + branch_index)]);
            let Some(feed) = copy.get_own_feed().filter(|feed| feed.origin() == base_feed.origin()) else { return };
            let Some(signed_head) = feed.signed_head() else { return };
            let Ok(chunk) = copy.store().export_chunk(&feed, base_feed.size(), signed_head) else { return };
            let message = Message::Entries {
                tip: chunk.signed_head.head,
                chunk: Box::new(chunk),
                cosigned_checkpoints: Vec::new(),
                is_repair: false,
            };
            for link in links.iter().skip(branch_index).step_by(2) {
                self.transmit_message(index, *link, Some(&message), Duration::ZERO);
            }
        }
    }
}
