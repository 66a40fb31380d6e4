//! Applying tombstones: bodies are hidden from readers at once, and maintenance then removes them from the disk.

use std::{collections::BTreeSet, ops::Range};

use counterfoil_verify::{Hash, record::Placements};

use super::{CORRUPT_SUFFIX, Feed, derived::add_index_keys};
use crate::{
    Result,
    block::Block,
    disk::Dir,
    frame,
    index::{MemIndex, Run, SortedStream},
};

const ERASED_FILE: &str = "erased";

/// The progress of removing erased bodies from the disk.
pub(super) struct PurgeState {
    /// The ids of the placement sets whose bodies are gone from the disk.
    purged_set_ids: BTreeSet<Hash>,
    /// The ids of the sets being purged. A corrupt segment can delay them over many maintenance rounds.
    pending_set_ids: Vec<Hash>,
    /// The first indexes of the segments that have been rewritten for `pending_set_ids` already.
    rewritten_segments: BTreeSet<u64>,
}

pub(super) fn load_purge_state(directory: &Dir) -> PurgeState {
    PurgeState {
        purged_set_ids: frame::load_value_or_default(directory, ERASED_FILE),
        pending_set_ids: Vec::new(),
        rewritten_segments: BTreeSet::new(),
    }
}

impl Feed {
    /// Hides the bodies at `placements` from now on, and schedules their removal. The feed must contain their head.
    pub(crate) fn apply_tombstone(&self, tombstone: Hash, placements: &Placements) {
        let mut tombstones = self.tombstones.write();
        let placement_sets = tombstones.entry(tombstone).or_default();
        if !placement_sets.contains(placements) {
            placement_sets.push(placements.clone());
        }
        if let Some(parent) = &self.parent {
            let clip = |(start, end): &(u64, u64)| (*start < self.start).then(|| (*start, self.start.min(*end)));
            parent.apply_tombstone(
                tombstone,
                &Placements { indexes: placements.indexes.iter().filter_map(clip).collect(), ..placements.clone() },
            );
        }
    }

    pub(crate) fn is_tombstone_applied(&self, tombstone: Hash, placements: &Placements) -> bool {
        self.tombstones.read().get(&tombstone).is_some_and(|placement_sets| {
            placement_sets.iter().any(|applied| applied.checkpoint == placements.checkpoint)
        })
    }

    pub(super) fn is_erased(&self, index: u64) -> bool {
        self.tombstones
            .read()
            .values()
            .flatten()
            .any(|placements| placements.ranges_within(index..index + 1).next().is_some())
    }

    /// Erases the bodies in `block` that an applied tombstone names.
    pub(crate) fn redact_erased_bodies(&self, block: &mut Block) {
        for (tombstone, placement_sets) in self.tombstones.read().iter() {
            for range in placement_sets
                .iter()
                .flat_map(|placements| placements.ranges_within(block.indexes()))
                .collect::<Vec<_>>()
            {
                for index in range {
                    block.erase_body(index, *tombstone);
                }
            }
        }
    }

    /// Each placement set that is still to be purged, with an id that is the same after a restart.
    fn list_unpurged_sets(&self, purge_state: &PurgeState) -> Vec<(Hash, Placements)> {
        let mut unpurged = Vec::new();
        for (tombstone, placement_sets) in self.tombstones.read().iter() {
            for placements in placement_sets {
                let set_id = Hash::digest_parts(&[&tombstone.0, &placements.checkpoint.head.root.0]);
                if !purge_state.purged_set_ids.contains(&set_id) {
                    unpurged.push((set_id, placements.clone()));
                }
            }
        }
        unpurged
    }

    /// Rewrites every segment and index run that still holds data from an erased body.
    pub(super) fn purge_erased_bodies(&self, purge_state: &mut PurgeState) -> Result<()> {
        let unpurged_sets = self.list_unpurged_sets(purge_state);
        if unpurged_sets.is_empty() {
            return Ok(());
        }
        let has_erased_entries = |span: &Range<u64>| {
            unpurged_sets.iter().any(|(_, placements)| placements.ranges_within(span.clone()).next().is_some())
        };
        let open_start = self.state.read().open.first_index;
        if has_erased_entries(&(open_start..self.size())) {
            self.seal_open_segment()?;
        }
        let set_ids: Vec<_> = unpurged_sets.iter().map(|(set_id, _)| *set_id).collect();
        if purge_state.pending_set_ids != set_ids {
            purge_state.pending_set_ids = set_ids.clone();
            purge_state.rewritten_segments.clear();
        }
        let mut remaining_spans = self.list_sealed_spans();
        remaining_spans
            .retain(|span| has_erased_entries(span) && !purge_state.rewritten_segments.contains(&span.start));
        // Segments that are known to be corrupt go last, so that their failure leaves no other's bodies on the disk.
        let (corrupt_spans, intact_spans): (Vec<_>, Vec<_>) =
            remaining_spans.into_iter().partition(|span| self.is_segment_corrupt(span.start));
        for group in [intact_spans, corrupt_spans] {
            let runs = self.state.read().runs.clone();
            for run in runs {
                let spans: Vec<_> = group.iter().filter(|span| run.span.contains(&span.start)).cloned().collect();
                if !spans.is_empty() {
                    self.purge_segments(&run, &spans)?;
                    purge_state.rewritten_segments.extend(spans.iter().map(|span| span.start));
                }
            }
        }
        self.directory.remove_by_suffix(CORRUPT_SUFFIX)?;
        let purged_set_ids = purge_state.purged_set_ids.iter().copied().chain(set_ids).collect();
        frame::save_value(&self.directory, ERASED_FILE, &purged_set_ids)?;
        purge_state.purged_set_ids = purged_set_ids;
        Ok(())
    }

    /// Rewrites the segments at `spans` without their erased bodies, then `run` without the keys of those bodies.
    fn purge_segments(&self, run: &Run, spans: &[Range<u64>]) -> Result<()> {
        let index_directory = self.index_directory();
        let mut new_runs = Vec::new();
        for span in spans {
            let blocks = self.read_blocks(span.clone()).collect::<Result<Vec<_>>>()?;
            let heads = self.open_sealed_segment(&self.state.read(), span.start)?.table.heads().collect();
            self.rewrite_segment(span.clone(), &blocks, heads)?;
            let mut mem_index = MemIndex::default();
            for block in &blocks {
                add_index_keys(&mut mem_index, span.start, block);
            }
            new_runs.push(Run::write(
                &index_directory,
                span.clone(),
                mem_index.to_sorted_postings().into_iter().map(Ok),
            )?);
        }
        let is_untouched = |index: u64| {
            spans.get(spans.partition_point(|span| span.end <= index)).is_none_or(|span| index < span.start)
        };
        let kept_postings =
            run.stream_postings().filter(|posting| posting.as_ref().map_or(true, |(_, index)| is_untouched(*index)));
        self.replace_runs(
            run.span.clone(),
            new_runs.iter().map(Run::stream_postings).chain([Box::new(kept_postings) as SortedStream]).collect(),
        )?;
        new_runs
            .iter()
            .filter(|new_run| new_run.span != run.span)
            .try_for_each(|new_run| new_run.remove(&index_directory))
    }
}
