//! Downloading every feed of a replica, and hashing it up to its checkpoint.

use std::{
    sync::mpsc::{self, SyncSender},
    thread,
};

use counterfoil_api::CheckpointsResponse;
use counterfoil_client::{ErrorKind, blocking::Client};
use counterfoil_log::{
    Chunk,
    audit::{AuditReport, FeedReplay, ReplayedFeed},
    block::Block,
};
use counterfoil_verify::{Checkpoint, Head, Policy, SignedCheckpoint};

use crate::{Error, Progress, ProgressCallback, Result};

/// How many downloaded chunks may wait to be hashed.
const CHUNK_QUEUE_CAPACITY: usize = 2;

/// The result of replaying a replica.
pub(crate) struct Replay {
    pub report: AuditReport,
    /// The feeds that hash to their checkpoints. If the report has no problem, these are all of them, and each has the
    /// same index here, in the report's `feeds` and in the calls of `visit_blocks`.
    pub feeds: Vec<ReplayedFeed>,
}

/// Replays every feed of the client's replica, and evaluates them under `policy`.
///
/// Each feed records its head at the sizes of `claimed_heads`. `visit_blocks` receives a feed's index and its next
/// blocks, which are unverified until this function returns a report without problems.
pub(crate) fn replay_feeds(
    client: &Client,
    policy: &Policy,
    claimed_heads: &[Checkpoint],
    on_progress: ProgressCallback,
    mut visit_blocks: impl FnMut(usize, &[Block]),
) -> Result<Replay> {
    let CheckpointsResponse { checkpoints, last_cosigned } = client.get_checkpoints()?;
    // The replica's roster only selects the sizes to record. The roster that is evaluated is rebuilt from the entries.
    let roster = client.get_roster()?;
    let retirements = roster.records().filter_map(|record| record.command()?.retirement());
    let signed_heads = retirements.flat_map(|retirement| &retirement.heads).chain(&last_cosigned);
    let sizes_to_record: Vec<_> = signed_heads
        .map(|signed| (signed.origin(), signed.head().size))
        .chain(claimed_heads.iter().map(|claimed| (claimed.origin.as_str(), claimed.head.size)))
        .collect();
    let total = checkpoints.iter().map(|checkpoint| checkpoint.head().size).fold(0, u64::saturating_add);

    let mut report = AuditReport::default();
    let mut feeds = Vec::new();
    for (feed_index, checkpoint) in checkpoints.into_iter().enumerate() {
        let sizes = sizes_to_record
            .iter()
            .filter(|(origin, _)| *origin == checkpoint.origin())
            .map(|(_, size)| *size)
            .collect();
        let outcome = replay_feed(client, checkpoint, sizes, &last_cosigned, |blocks| {
            let increment = blocks.iter().map(|block| block.indexes().count() as u64).sum();
            report.entry_count += increment;
            on_progress(Progress { increment, total });
            visit_blocks(feed_index, blocks);
        });
        match outcome {
            Ok(feed) => feeds.push(feed),
            Err(error) if matches!(error.kind(), ErrorKind::VerificationFailed | ErrorKind::NotFound) => {
                report.problems.push(error.to_string());
            }
            Err(error) => return Err(error),
        }
    }
    if report.problems.is_empty() {
        report.evaluate_feeds(policy, &feeds, |feed_index, size| feeds[feed_index].get_recorded_head(size));
    }
    Ok(Replay { report, feeds })
}

/// Hashes one feed up to `checkpoint`, while a second thread downloads its next chunks.
fn replay_feed(
    client: &Client,
    checkpoint: SignedCheckpoint,
    sizes_to_record: Vec<u64>,
    last_cosigned: &[SignedCheckpoint],
    mut visit_blocks: impl FnMut(&[Block]),
) -> Result<ReplayedFeed> {
    let origin = checkpoint.origin().to_owned();
    let head = checkpoint.head();
    let mut replay = FeedReplay::new(checkpoint, sizes_to_record);
    thread::scope(|scope| {
        // An early return drops the receiver, which stops the download before the scope joins its thread.
        let (sender, receiver) = mpsc::sync_channel(CHUNK_QUEUE_CAPACITY);
        scope.spawn(move || download_chunks(client, &origin, head, &sender));
        for chunk in receiver {
            let blocks = replay.add_chunk(&chunk?).map_err(Error::InvalidEntries)?;
            visit_blocks(&blocks);
        }
        replay.finish(last_cosigned).map_err(Error::InvalidEntries)
    })
}

/// Sends the feed's chunks up to `head`. It stops after an error, or after a chunk that does not advance.
fn download_chunks(client: &Client, origin: &str, head: Head, sender: &SyncSender<Result<Chunk>>) {
    let mut start_index = 0;
    while start_index < head.size {
        let chunk = download_chunk(client, origin, start_index, &head);
        let end_index = chunk.as_ref().map_or(start_index, |chunk| chunk.signed_head.head.size);
        let is_received = sender.send(chunk).is_ok();
        if !is_received || end_index <= start_index {
            return;
        }
        start_index = end_index;
    }
}

fn download_chunk(client: &Client, origin: &str, start_index: u64, head: &Head) -> Result<Chunk> {
    let bytes = client
        .get_feed_chunk(origin, start_index, head)
        .map_err(|source| Error::FeedDownload { origin: origin.into(), source })?;
    Chunk::decode(&bytes).map_err(Error::InvalidEntries)
}
