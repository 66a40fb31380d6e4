//! Reconciling the bucket with the feeds: deleting objects that others have replaced, and repairing segments from
//! intact ones.
//!
//! An object is deleted only once other objects in the same listing hold all of its leaves. So a data directory that
//! has been restored to an earlier state cannot destroy entries that it does not know.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use super::uploader::{SegmentUploader, SweepState};
use crate::{
    ErrorKind, Feed, Refusal, Result,
    segment_object::{self, SEGMENTS_PREFIX, SegmentObject},
    stub::Stub,
};

/// A cancelled upload can still arrive, so the bucket is swept at least this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// The delay before an incomplete sweep or a failed repair is retried.
const RETRY_DELAY: Duration = Duration::from_secs(60);

fn has_elapsed(last_run: Option<Instant>, interval: Duration) -> bool {
    last_run.is_none_or(|instant| instant.elapsed() >= interval)
}

/// Whether `spans`, sorted by their starts, cover every index of `required`.
fn covers_range<'a>(spans: impl Iterator<Item = &'a Range<u64>>, required: &Range<u64>) -> bool {
    spans.fold(required.start, |reached, span| if span.start <= reached { reached.max(span.end) } else { reached })
        >= required.end
}

impl SegmentUploader {
    /// Sweeps the bucket if that is due. Fails while the bucket has an object with entries that no local feed has.
    pub(super) fn sweep_bucket(&mut self) -> Result<()> {
        let SweepState { last_sweep, has_uploaded, has_leftovers, .. } = self.sweep_state;
        let is_requested = self.archive.needs_sweep.swap(false, Ordering::SeqCst);
        if is_requested
            || has_elapsed(last_sweep, SWEEP_INTERVAL)
            || has_leftovers && (has_uploaded || has_elapsed(last_sweep, RETRY_DELAY))
        {
            let result = self.run_sweep();
            if result.is_err() {
                self.archive.needs_sweep.store(true, Ordering::SeqCst);
            }
            result?;
        }
        let Some(unknown_object) = &self.sweep_state.unknown_object else { return Ok(()) };
        Err(Refusal::UnknownObject { url: format!("{}/{unknown_object}", self.archive.bucket.url()) }.into())
    }

    fn run_sweep(&mut self) -> Result<()> {
        self.archive.require_holder(self.holder)?;
        if has_elapsed(self.sweep_state.last_record_check, SWEEP_INTERVAL) {
            self.invalidate_altered_records()?;
            self.sweep_state.last_record_check = Some(Instant::now());
        }
        self.upload_records()?;
        let listed = SegmentObject::list(&self.archive.bucket, SEGMENTS_PREFIX)?;
        let mut feeds = BTreeMap::<_, Vec<_>>::new();
        for feed in self.replica.store().list_feeds() {
            feeds.entry(segment_object::format_origin_hash(feed.origin())).or_default().push(feed);
        }
        let SweepState { last_repair, last_record_check, .. } = self.sweep_state;
        let mut state =
            SweepState { last_sweep: Some(Instant::now()), last_repair, last_record_check, ..SweepState::default() };
        for objects in listed.chunk_by(|left, right| left.origin_hash == right.origin_hash) {
            self.sweep_feed(feeds.get(&objects[0].origin_hash).map_or(&[], Vec::as_slice), objects, &mut state)?;
        }
        self.sweep_state = state;
        Ok(())
    }

    /// Deletes those `objects` of one feed that referenced objects have replaced, and records the rest in `state`.
    fn sweep_feed(&self, branches: &[Arc<Feed>], objects: &[SegmentObject], state: &mut SweepState) -> Result<()> {
        let mut referenced = Vec::new();
        let mut unreferenced = Vec::new();
        for object in objects {
            match branches.iter().find(|feed| self.is_referenced(feed, object)) {
                Some(feed) => referenced.push((feed, &object.span)),
                None => unreferenced.push(object),
            }
        }
        for object in unreferenced {
            let containing_branches: Vec<_> = branches.iter().filter(|feed| feed.contains_object(object)).collect();
            let is_replaced = |feed: &&Arc<Feed>| {
                let is_shared = |(other, span): &&(&Arc<Feed>, &Range<u64>)| {
                    span.end.min(object.span.end) <= feed.common_prefix_size(other)
                        && !other.is_segment_corrupt(span.start)
                };
                covers_range(referenced.iter().filter(is_shared).map(|(_, span)| *span), &object.span)
            };
            if containing_branches.iter().any(is_replaced) {
                self.archive.bucket.delete(&object.to_string())?;
            } else {
                state.has_leftovers = true;
                state.unknown_object =
                    state.unknown_object.take().or_else(|| containing_branches.is_empty().then(|| object.clone()));
            }
        }
        Ok(())
    }

    /// Whether a stub of `feed` references `object`.
    fn is_referenced(&self, feed: &Feed, object: &SegmentObject) -> bool {
        let stub = Stub::open(feed.directory(), object.span.start).ok().flatten();
        stub.and_then(|stub| stub.read_manifest().ok()).is_some_and(|manifest| manifest.object == *object)
    }

    /// Repairs a corrupt segment from the bucket, in case only its stub was corrupt, or its object has been restored.
    pub(super) fn repair_segments(&mut self) -> Result<()> {
        let feeds = self.replica.store().list_feeds();
        let corrupt_segments: Vec<_> =
            feeds.iter().filter_map(|feed| Some((feed, feed.find_corrupt_span()?))).collect();
        if corrupt_segments.is_empty() || !has_elapsed(self.sweep_state.last_repair, RETRY_DELAY) {
            return Ok(());
        }
        let bucket = &self.archive.bucket;
        for (feed, span) in corrupt_segments {
            let objects = SegmentObject::list(
                bucket,
                &format!("{SEGMENTS_PREFIX}/{}", segment_object::format_origin_hash(feed.origin())),
            )?;
            for object in objects.iter().filter(|object| object.span == span) {
                let result = object.download(bucket).and_then(|(scan, blocks)| {
                    let heads = scan.table.heads().filter(|signed| signed.verify(feed.key()).is_ok());
                    self.replica.store().replace_segment(feed, span.clone(), blocks, heads.collect())
                });
                match result {
                    Ok(()) => return Ok(()),
                    Err(error) if matches!(error.kind(), ErrorKind::BucketUnavailable | ErrorKind::Storage) => {
                        return Err(error);
                    }
                    Err(_) => {}
                }
            }
        }
        self.sweep_state.last_repair = Some(Instant::now());
        Ok(())
    }
}
