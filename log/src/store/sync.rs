//! Exporting and importing chunks. Nothing is stored until it hashes to a head that its feed's key signed.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use bytes::Bytes;
use counterfoil_verify::{
    Hash, Head, VerifierKey,
    leaf::LeafHasher,
    record::{Change, Record},
    roster::Roster,
};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::{
    Feed, InvalidInput, Refusal, Result, SignedHead,
    block::{self, Block, Content, Entry},
    feed::{CommitAuthority, MAX_COMMIT_BYTES},
    metadata,
    segment::{self, FULL_BLOCK_ENTRIES},
};

const FORMAT: &str = "counterfoil/chunk/v1";
/// The most accounted bytes in a chunk. Branches and repairs can leave signed heads twice as far apart as commits do.
const MAX_CHUNK_BYTES: u64 = 4 * MAX_COMMIT_BYTES;
/// The accounted bytes of small blocks that an export repacks at a time.
const REPACK_BATCH_BYTES: u64 = 256 << 10;
/// The most branches of one feed. Relayed branches need this higher limit so that replicas converge.
const MAX_BRANCHES: usize = 32;
/// The limit for branches that the feed's own writer sends.
const MAX_BRANCHES_FROM_WRITER: usize = 4;
const MAX_FEEDS_PER_MEMBER: usize = 256;

/// The entries between two heads of a feed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub origin: String,
    /// The head that the entries follow.
    pub base: Head,
    /// The head that they lead to.
    pub signed_head: SignedHead,
    /// Block frames.
    pub frames: Bytes,
    /// The tombstones for the bodies that are missing, after the owner records that those cite.
    pub tombstone_records: Vec<Record>,
}

/// The effect of importing a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImportOutcome {
    Extended,
    /// The chunk started a new branch: the feed has forked.
    Forked,
    AlreadyStored,
    /// The chunk's base is not stored, so it could not be verified.
    MissingBase,
}

impl Chunk {
    /// Encodes the chunk as auditors download it.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_vec(&(FORMAT, self)).expect("encoding plain data in memory")
    }

    /// Decodes the output of [`Self::encode`].
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match postcard::from_bytes::<(&str, Self)>(bytes) {
            Ok((FORMAT, chunk)) => Ok(chunk),
            _ => Err(InvalidInput::UndecodableChunk { length: bytes.len() }.into()),
        }
    }

    /// Decodes the entries from `base` to `signed_head`, without hashing them.
    pub fn decode_blocks(&self) -> Result<Vec<Block>> {
        let start = self.base.size;
        let end = self.signed_head.head.size;
        Block::decode_all(&self.frames, start, MAX_CHUNK_BYTES)
            .filter(|blocks| blocks.last().is_some_and(|last| last.indexes().end == end))
            .ok_or_else(|| InvalidInput::UndecodableEntries { origin: self.origin.clone(), start, end }.into())
    }

    /// `roster` extended with the chunk's tombstones and its feed's opening, or `None` if it has them all.
    fn extend_roster(&self, roster: &Roster, blocks: &[Block]) -> Option<Roster> {
        let opening_body = blocks.first().filter(|_| self.base.size == 0).and_then(|block| block.entry(0).body());
        let records: Vec<_> = opening_body
            .into_iter()
            .flat_map(metadata::parse_roster_records)
            .chain(self.tombstone_records.iter().cloned())
            .collect();
        records.iter().any(|record| roster.get_record(&record.id()).is_none()).then(|| {
            let mut roster = roster.clone();
            roster.extend(records);
            roster
        })
    }
}

/// The ranges of a feed's entries that have no body, each with the id of the tombstone that it cites.
#[derive(Default)]
pub(crate) struct ErasedRanges(pub Vec<(Range<u64>, Hash)>);

impl ErasedRanges {
    fn from_blocks(blocks: &[Block]) -> Self {
        let mut ranges = Self::default();
        for block in blocks {
            ranges.add_block(block);
        }
        ranges
    }

    pub fn add_block(&mut self, block: &Block) {
        for (entry, index) in block.entries().zip(block.indexes()) {
            let Content::Erased { tombstone, .. } = entry.content else { continue };
            // Only receipts can be erased, so any other kind gets an id that matches no tombstone.
            let tombstone = if entry.is_receipt() { tombstone } else { Hash::default() };
            match self.0.last_mut() {
                Some((range, cited)) if range.end == index && *cited == tombstone => range.end += 1,
                _ => self.0.push((index..index + 1, tombstone)),
            }
        }
    }

    /// Checks that the cited tombstone is in `roster` and names each erased entry of `origin`.
    pub fn verify_tombstones(&self, roster: &Roster, origin: &str) -> Result<()> {
        for (range, tombstone) in &self.0 {
            let record = roster.get_record(tombstone);
            let is_named =
                |index: u64| record.is_some_and(|record| record.erases_any_placement(origin, &(index..index + 1)));
            if let Some(index) = range.clone().find(|index| !is_named(*index)) {
                return Err(InvalidInput::MissingTombstone { origin: origin.into(), index }.into());
            }
        }
        Ok(())
    }
}

/// The entries of a chunk, with the keys of its feed.
struct UnpackedChunk {
    blocks: Vec<Block>,
    key: VerifierKey,
    /// The replica that writes the feed, or `key` again for a shard's feed.
    writer: VerifierKey,
}

impl Store {
    /// Exports the entries from index `from` up to the nearest signed head, or to `toward`, which `feed` must contain.
    pub fn export_chunk(&self, feed: &Feed, from: u64, toward: SignedHead) -> Result<Chunk> {
        let signed =
            feed.find_next_signed_head(from)?.filter(|next| next.head.size < toward.head.size).unwrap_or(toward);
        let metadata = self.metadata();
        let mut remaining = from..signed.head.size;
        let has_erased_entries =
            metadata.roster.records().any(|record| record.erases_any_placement(feed.origin(), &remaining));
        let mut frames = Vec::new();
        let mut cited = BTreeSet::new();
        while !remaining.is_empty() {
            if !has_erased_entries {
                remaining.start = feed.copy_frames(remaining.clone(), &mut frames)?;
            }
            // Blocks that cannot be copied as stored are repacked, up to the next full block.
            let mut blocks = Vec::new();
            let mut accounted_bytes = 0;
            for block in feed.read_blocks(remaining.clone()) {
                let block = blocks.push_mut(block?);
                accounted_bytes += block.accounted_bytes();
                if accounted_bytes >= REPACK_BATCH_BYTES || block.indexes().count() as u64 >= FULL_BLOCK_ENTRIES {
                    break;
                }
            }
            let entries = block::collect_entries(&blocks);
            block::encode_blocks(&mut frames, remaining.start, &entries, |_, _, _| {});
            cited.extend(entries.iter().filter_map(|entry| match entry.content {
                Content::Erased { tombstone, .. } => Some(tombstone),
                Content::Present { .. } => None,
            }));
            remaining.start += entries.len() as u64;
        }
        let owners = metadata.roster.owner_chain().iter().filter(|_| !cited.is_empty());
        let tombstone_records =
            owners.chain(cited.iter().filter_map(|id| metadata.roster.get_record(id))).cloned().collect();
        Ok(Chunk {
            origin: feed.origin().to_string(),
            base: feed.compute_head(from)?,
            signed_head: signed,
            frames: frames.into(),
            tombstone_records,
        })
    }

    /// Decodes `chunk`, and verifies its head's signature and its tombstones. The entries are not hashed yet.
    fn unpack_chunk(&self, chunk: &Chunk) -> Result<UnpackedChunk> {
        let metadata = self.metadata();
        let blocks = chunk.decode_blocks()?;
        let extended = chunk.extend_roster(&metadata.roster, &blocks);
        let roster = extended.as_ref().unwrap_or(&metadata.roster);
        let opened = roster.feed_openings().get(&chunk.origin).map(|opening| (&opening.key, &opening.replica));
        let keys = opened.or_else(|| roster.get_epoch_feed(&chunk.origin).map(|feed| (&feed.key, &feed.key)));
        let (key, writer) = keys.ok_or_else(|| InvalidInput::UnknownFeed { origin: chunk.origin.clone() })?;
        chunk.signed_head.verify(key)?;
        ErasedRanges::from_blocks(&blocks).verify_tombstones(roster, &chunk.origin)?;
        // Tombstones are relayed with the entries that they erase, even before the feed that logged them arrives.
        self.add_records(&chunk.tombstone_records);
        Ok(UnpackedChunk { blocks, key: key.clone(), writer: writer.clone() })
    }

    /// Adds `records` that did not arrive in an entry, such as a new peer's credentials.
    pub fn add_records(&self, records: &[Record]) {
        // Anyone can sign an opening, so those count only in a feed, where a quota bounds them.
        let is_new = |record: &&Record| {
            !matches!(record.change(), Change::OpenFeed { .. })
                && self.metadata.read().roster.get_record(&record.id()).is_none()
        };
        let records: Vec<_> = records.iter().filter(is_new).cloned().collect();
        if !records.is_empty() {
            Arc::make_mut(&mut self.metadata.write()).add_records(&records);
            self.apply_tombstones();
        }
    }

    /// Verifies `chunk` and stores its new entries. `sender` is the peer that sent it, which selects the branch limit.
    pub fn import_chunk(&self, chunk: &Chunk, sender: &VerifierKey) -> Result<ImportOutcome> {
        let _import_guard = self.import_lock.lock();
        if self.find_branch_with_head(&chunk.origin, &chunk.signed_head.head)?.is_some() {
            return Ok(ImportOutcome::AlreadyStored);
        }
        let branches = self.feeds.read().get(chunk.origin.as_str()).cloned().unwrap_or_default();
        let mut bases = Vec::new();
        for branch in &branches {
            if branch.contains_head(&chunk.base)? {
                bases.push(branch);
            }
        }
        if bases.is_empty() && chunk.base != Head::empty() {
            return Ok(ImportOutcome::MissingBase);
        }
        let UnpackedChunk { blocks, key, writer } = self.unpack_chunk(chunk)?;
        let entries = block::collect_entries(&blocks);
        let best_base = match bases.as_slice() {
            [only] if only.size() == chunk.base.size => Some(((*only).clone(), chunk.base.size)),
            _ => find_longest_shared_prefix(chunk, &entries, &bases)?,
        };
        self.check_quota(&writer, branches.is_empty())?;
        let (feed, first_index, outcome) = match best_base {
            None => (self.create_feed(&key, None)?, 0, ImportOutcome::Extended),
            Some((feed, shared_size)) if shared_size == feed.size() => (feed, shared_size, ImportOutcome::Extended),
            Some((parent, shared_size)) => {
                let limit = if *sender == writer { MAX_BRANCHES_FROM_WRITER } else { MAX_BRANCHES };
                if branches.len() >= limit {
                    return Err(Refusal::BranchQuotaExceeded { origin: chunk.origin.clone(), limit }.into());
                }
                for branch in &branches {
                    branch.close();
                }
                (self.create_feed(&key, Some((parent, shared_size)))?, shared_size, ImportOutcome::Forked)
            }
        };
        // Padded frames would consume the writer's quota, whoever sent them, so they are encoded again.
        let is_unpadded = chunk.frames.len() as u64 <= blocks.iter().map(Block::accounted_bytes).sum();
        let reusable_frames = (first_index == chunk.base.size && is_unpadded).then_some((&*chunk.frames, &*blocks));
        let authority = CommitAuthority::Peer(chunk.signed_head, reusable_frames);
        self.commit_entries(&feed, first_index, &entries[(first_index - chunk.base.size) as usize..], &[], authority)?;
        Ok(outcome)
    }

    fn check_quota(&self, writer: &VerifierKey, is_new_feed: bool) -> Result<()> {
        let metadata = self.metadata();
        let origins = metadata.roster.feed_openings().iter().filter(|(_, opening)| opening.replica == *writer);
        // A shard's feed counts as its own writer, so each epoch has a quota.
        let origins = origins.map(|(origin, _)| origin.as_str()).chain([writer.name()]);
        let feeds: Vec<_> = origins.flat_map(|origin| self.list_branches(origin)).collect();
        let bytes = feeds.iter().map(|feed| feed.get_stored_bytes()).sum::<Result<u64>>()?;
        let limit_bytes = self.limits.member_quota_bytes;
        if bytes >= limit_bytes {
            return Err(Refusal::SpaceQuotaExceeded { writer: writer.name().into(), limit_bytes }.into());
        }
        if is_new_feed && feeds.len() >= MAX_FEEDS_PER_MEMBER {
            return Err(Refusal::FeedQuotaExceeded { writer: writer.name().into(), limit: MAX_FEEDS_PER_MEMBER }.into());
        }
        Ok(())
    }

    /// Replaces the corrupt segment of `feed` that holds `span`, from consecutive `chunks` that cover it.
    pub fn repair_segment(&self, feed: &Feed, span: Range<u64>, chunks: &[Chunk]) -> Result<()> {
        let mut blocks = Vec::new();
        let mut accounted_bytes = 0;
        for chunk in chunks {
            let UnpackedChunk { blocks: unpacked, key, .. } = self.unpack_chunk(chunk)?;
            accounted_bytes += unpacked.iter().map(Block::accounted_bytes).sum::<u64>();
            if key != *feed.key() || accounted_bytes > segment::MAX_ACCOUNTED_BYTES {
                return Err(InvalidInput::InvalidRepair { origin: feed.origin().to_string() }.into());
            }
            blocks.extend(unpacked);
        }
        self.replace_segment(feed, span, blocks, chunks.iter().map(|chunk| chunk.signed_head).collect())
    }

    /// Like [`Self::repair_segment`], from `blocks` of any source. The caller must have verified the signatures of
    /// `heads`.
    ///
    /// Tombstones are checked here even after `unpack`, whose roster also holds records that only the chunk carried.
    pub(crate) fn replace_segment(
        &self,
        feed: &Feed,
        span: Range<u64>,
        blocks: Vec<Block>,
        heads: Vec<SignedHead>,
    ) -> Result<()> {
        ErasedRanges::from_blocks(&blocks).verify_tombstones(&self.metadata().roster, feed.origin())?;
        feed.repair_segment(span, blocks, heads)?;
        self.load_metadata()
    }
}

/// Verifies the chunk's root, then returns the branch in `bases` that shares the longest prefix with it, and that
/// prefix's size.
fn find_longest_shared_prefix(
    chunk: &Chunk,
    entries: &[Entry],
    bases: &[&Arc<Feed>],
) -> Result<Option<(Arc<Feed>, u64)>> {
    let mut hasher = LeafHasher::default();
    let leaves: Vec<_> = entries.iter().map(|entry| entry.compute_leaf_hash(&mut hasher)).collect();
    let mut frontier =
        bases.first().map(|feed| feed.compute_frontier(chunk.base.size)).transpose()?.unwrap_or_default();
    for leaf in &leaves {
        frontier.push(*leaf);
    }
    if frontier.head() != chunk.signed_head.head {
        let size = chunk.signed_head.head.size;
        return Err(InvalidInput::RootMismatch { origin: chunk.origin.clone(), size }.into());
    }
    let mut shared_sizes = Vec::new();
    for feed in bases {
        let stored_leaves = feed.read_verified_hashes(0, chunk.base.size..feed.size().min(frontier.size()))?;
        let shared_size = chunk.base.size
            + stored_leaves.iter().zip(&leaves).take_while(|(stored, received)| stored == received).count() as u64;
        shared_sizes.push((Arc::clone(feed), shared_size));
    }
    // On a tie, prefer a branch that ends there, because it can be extended without a fork.
    Ok(shared_sizes.into_iter().rev().max_by_key(|(feed, shared_size)| (*shared_size, *shared_size == feed.size())))
}
