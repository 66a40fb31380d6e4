//! Auditing a replica's data directory, which is only read. Segments are verified in parallel, each from its own
//! header.

use std::cell::OnceCell;

use counterfoil_verify::{Head, Policy, merkle::Frontier};
use rayon::prelude::*;

use super::{AuditReport, FeedScanState, ReplayedFeed};
use crate::{
    CorruptionCause, CosignedHead, Error, Result, SignedHead,
    disk::Dir,
    feed::{self, COSIGNED_FILE, FeedDescriptor, INDEX_DIRECTORY},
    frame, index,
    segment::{self, ScanEnd, SegmentScan},
    store::{self, FeedDirectory},
    stub::Stub,
    tree::{PendingTreeNodes, TreeFiles},
};

/// One segment that has been hashed.
struct VerifiedSegment {
    start_frontier: Frontier,
    end_frontier: Frontier,
    signed: Option<SignedHead>,
    scan_state: FeedScanState,
    /// The feed's heads at the requested sizes within the segment.
    heads: Vec<Head>,
    problems: Vec<String>,
    notes: Vec<String>,
}

/// How far the segments of a feed have been chained together.
enum ChainEnd {
    /// No segment has been added. The first must start at this index.
    Start(u64),
    /// The frontier after the last segment.
    After(Frontier),
    /// The last segment is corrupt, so its end is unknown.
    Unknown,
}

impl ChainEnd {
    fn size(&self) -> Option<u64> {
        match self {
            Self::Start(index) => Some(*index),
            Self::After(frontier) => Some(frontier.size()),
            Self::Unknown => None,
        }
    }

    /// Whether a segment whose header has `frontier` can come next.
    fn is_continued_by(&self, frontier: &Frontier) -> bool {
        match self {
            Self::Start(index) => *index == frontier.size(),
            Self::After(previous) => previous == frontier,
            Self::Unknown => true,
        }
    }
}

/// Audits the data directory `root` under `policy`. `progress` receives the size of each verified segment, and the
/// total size of all segments.
pub fn audit_directory(root: &Dir, policy: &Policy, progress: impl Fn(u64, u64) + Sync) -> Result<AuditReport> {
    let mut report = AuditReport::default();
    let Some(stored_feeds) = report_corruption(store::list_feed_directories(root), &mut report)? else {
        return Ok(report);
    };
    report_corruption(store::load_metadata_copy(root), &mut report)?;
    let mut total_bytes = 0;
    for FeedDirectory { feed_directory, .. } in &stored_feeds {
        // A segment that cannot be opened is reported when it is verified.
        let get_size =
            |first_index| segment::open_segment(feed_directory, first_index).and_then(|file| file.size()).ok();
        total_bytes += segment::list_segments(feed_directory)?.into_iter().filter_map(get_size).sum::<u64>();
    }
    let mut replayed_feeds = Vec::new();
    let mut replayed_sources = Vec::new();
    for source in &stored_feeds {
        let report_progress = |bytes| progress(bytes, total_bytes);
        if let Some(feed) = audit_feed(&source.feed_directory, &source.descriptor, &mut report, &report_progress)? {
            replayed_feeds.push(feed);
            replayed_sources.push(source);
        }
    }
    // Corruption hides what else the feeds hold, and reporting that as missing too would only obscure the cause.
    if replayed_feeds.len() < stored_feeds.len() && !report.problems.is_empty() {
        return Ok(report);
    }
    // A head that cannot be read at the moment must not be reported as a wrong one.
    let first_error = OnceCell::new();
    report.evaluate_feeds(policy, &replayed_feeds, |position, size| {
        let source = replayed_sources[position];
        compute_head(&source.feed_directory, &source.descriptor, size).unwrap_or_else(|error| {
            first_error.get_or_init(|| error);
            None
        })
    });
    first_error.into_inner().map_or(Ok(report), Err)
}

/// Verifies one feed directory. Returns `None` unless it holds an unbroken chain of segments with a signed head.
fn audit_feed(
    directory: &Dir,
    descriptor: &FeedDescriptor,
    report: &mut AuditReport,
    progress: &(impl Fn(u64) + Sync),
) -> Result<Option<ReplayedFeed>> {
    // A running replica only adds to these, so reading them before the segments cannot raise a false alarm.
    let acknowledged_size = feed::read_acknowledged_size(directory)?;
    let cosigned: Vec<CosignedHead> =
        report_corruption(frame::load_value(directory, COSIGNED_FILE), report)?.flatten().unwrap_or_default();
    let segments = segment::list_segments(directory)?;
    let index_directory = directory.child(INDEX_DIRECTORY);
    let Some(newest_start) = segments.last().copied() else {
        if acknowledged_size > 0 {
            report.problems.push(format!("{} has no segments", directory.path().display()));
        }
        return Ok(None);
    };
    let tree = TreeFiles::open(&index_directory, descriptor.start_index(), newest_start)?;
    let sizes: Vec<_> = cosigned.iter().map(CosignedHead::size).collect();
    let verify = |first_index: &u64| {
        verify_segment(
            directory,
            descriptor,
            *first_index,
            tree.as_ref().filter(|_| *first_index < newest_start),
            *first_index == newest_start,
            &sizes,
            progress,
        )
    };
    // A read can overlap a write in progress, which a second read does not see again.
    let verified_segments: Vec<_> =
        segments.par_iter().map(|first_index| verify(first_index).or_else(|_| verify(first_index))).collect();
    // A merge may remove a run between listing and opening it.
    let runs = crate::disk::ignore_not_found(index::open_covering_runs(
        &index_directory,
        descriptor.start_index()..newest_start,
    ))?
    .unwrap_or_default();
    for result in runs.par_iter().map(|run| run.verify_checksums()).collect::<Vec<_>>() {
        report_corruption(result, report)?;
    }

    let mut scan_state = FeedScanState::default();
    let mut heads = Vec::new();
    let mut signed = None;
    let mut is_intact = true;
    let mut end = ChainEnd::Start(descriptor.start_index());
    for (first_index, segment) in segments.iter().zip(verified_segments) {
        let Some(segment) = report_corruption(segment, report)? else {
            is_intact = false;
            end = ChainEnd::Unknown;
            continue;
        };
        if let Some(end_index) = end.size()
            && !end.is_continued_by(&segment.start_frontier)
        {
            let path = directory.path().join(segment::format_file_name(*first_index));
            let path = path.display();
            report
                .problems
                .push(format!("{path} does not follow from the entries before it, which end at {end_index}"));
            is_intact = false;
        }
        report.entry_count += segment.end_frontier.size() - first_index;
        report.problems.extend(segment.problems);
        report.notes.extend(segment.notes);
        scan_state.append(segment.scan_state);
        heads.extend(segment.heads);
        signed = segment.signed.or(signed);
        end = ChainEnd::After(segment.end_frontier);
    }
    if let Some(end_index) = end.size()
        && end_index < acknowledged_size
    {
        let path = directory.path().join(segment::format_file_name(newest_start));
        let path = path.display();
        report.problems.push(format!("{path} ends at entry {end_index}, but {acknowledged_size} were acknowledged"));
        is_intact = false;
    }
    let Some(signed) = signed.filter(|_| is_intact) else { return Ok(None) };
    let mut checkpoints = vec![signed.to_checkpoint(&descriptor.key, &[])];
    for cosigned in
        cosigned.iter().filter(|cosigned| (descriptor.start_index() + 1..=signed.head.size).contains(&cosigned.size()))
    {
        if heads.contains(&cosigned.signed_head.head) {
            checkpoints.push(cosigned.signed_head.to_checkpoint(&descriptor.key, &cosigned.cosignatures));
        } else {
            report.problems.push(format!(
                "{}: the cosigned checkpoint of size {} is of other entries",
                descriptor.key.name(),
                cosigned.size()
            ));
        }
    }
    Ok(Some(ReplayedFeed { origin: descriptor.key.name().into(), head: signed.head, checkpoints, scan_state }))
}

/// Hashes one segment again to find the head that its feed had at `size`.
fn compute_head(directory: &Dir, descriptor: &FeedDescriptor, size: u64) -> Result<Option<Head>> {
    let Some(first_index) = segment::list_segments(directory)?.into_iter().rfind(|first_index| *first_index < size)
    else {
        return Ok(None);
    };
    Ok(verify_segment(directory, descriptor, first_index, None, true, &[size], &|_| {})?.heads.pop())
}

/// Adds corruption in `result` to the problems of `report`, and returns `None` for it.
fn report_corruption<T>(result: Result<T>, report: &mut AuditReport) -> Result<Option<T>> {
    match result {
        Err(Error::Corrupted(corruption)) => {
            report.problems.push(corruption.to_string());
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Verifies the segment that starts at `first_index`, compares it with `tree` if given, and computes its heads at
/// `sizes`.
fn verify_segment(
    directory: &Dir,
    descriptor: &FeedDescriptor,
    first_index: u64,
    tree: Option<&TreeFiles>,
    is_newest: bool,
    sizes: &[u64],
    progress: &impl Fn(u64),
) -> Result<VerifiedSegment> {
    let file = segment::open_segment(directory, first_index)?;
    let bytes = file.read_all()?;
    let mut tree_nodes = PendingTreeNodes::default();
    let mut scan_state = FeedScanState::default();
    let scan = segment::scan_segment(
        file.path(),
        &bytes,
        first_index,
        |level, hash| tree_nodes.add_node(level, hash),
        |block| {
            scan_state.add_block(&block);
            Ok(())
        },
    )?;
    progress(bytes.len() as u64);
    Stub::open(directory, first_index)?.map_or(Ok(()), |stub| stub.verify_checksums())?;
    let SegmentScan { header, frontier, valid_length: length, last_signed_head: signed, signed_length, end, .. } = scan;
    let mut notes = Vec::new();
    match end {
        ScanEnd::Sealed => {}
        ScanEnd::Open if is_newest => {}
        ScanEnd::Open => return Err(file.corruption_error(length, CorruptionCause::MissingTable)),
        ScanEnd::Torn(torn) if is_newest => {
            notes.push(format!("{} ends in an unfinished write at byte {}", torn.file.display(), torn.offset));
        }
        ScanEnd::Torn(corruption) | ScanEnd::Corrupted(corruption) => return Err(Error::Corrupted(corruption)),
    }
    if is_newest && length > signed_length {
        notes.push(format!("{} ends in entries that are not signed yet", file.path().display()));
    }
    if let Some(signed) = signed
        && signed.verify(&descriptor.key).is_err()
    {
        let cause = CorruptionCause::InvalidHeadSignature { size: signed.head.size };
        return Err(file.corruption_error(signed_length, cause));
    }
    let leaves = tree_nodes.stored_level(0);
    let compute_head_at = |size: &u64| {
        let mut frontier = header.frontier.clone();
        for leaf in &leaves[..(size - first_index) as usize] {
            frontier.push(*leaf);
        }
        frontier.head()
    };
    let covered_sizes = first_index + 1..frontier.size() + 1;
    let heads = sizes.iter().filter(|size| covered_sizes.contains(size)).map(compute_head_at).collect();
    let tree_error = tree.and_then(|tree| tree.verify_hashes(first_index, &tree_nodes).err());
    let problems = tree_error
        .map(|corruption| format!("{corruption} (the replica rebuilds its index directory by itself)"))
        .into_iter()
        .collect();
    Ok(VerifiedSegment {
        start_frontier: header.frontier,
        end_frontier: frontier,
        signed,
        scan_state,
        heads,
        problems,
        notes,
    })
}
