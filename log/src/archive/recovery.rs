//! Recovering feeds from a bucket. Its objects are imported like a peer's chunks, so they are trusted no further.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use counterfoil_verify::{
    Head,
    record::{Change, Record, Role},
};

use super::{SegmentUploader, uploader::RECORDS_PREFIX};
use crate::{
    Chunk, ErrorKind, ImportOutcome, InvalidInput, Refusal, Result,
    block::{self, Block},
    metadata::{self, RosterEntry},
    segment_object::{self, SEGMENTS_PREFIX, SegmentObject},
};

/// Entries at the end of a segment that only a head in the next one signs. A repaired segment can end in some.
struct UnsignedEntries {
    /// The head that the entries follow.
    base: Head,
    blocks: Vec<Block>,
    /// The head that the next segment must start from.
    end: Head,
}

impl SegmentUploader {
    /// Imports what the bucket holds and this replica lacks. It can be interrupted and run again.
    pub(super) fn recover_from_bucket(&mut self) -> Result<()> {
        let archive = self.archive.clone();
        let replica = self.replica.clone();
        let objects = SegmentObject::list(&archive.bucket, SEGMENTS_PREFIX)?;
        let records = self.download_records()?;
        replica.store().add_records(&records);
        let metadata = replica.store().metadata();
        let opened = records.iter().filter_map(|record| match record.change() {
            Change::OpenFeed { feed, .. } => Some(feed.name()),
            _ => Some(metadata.roster.get_epoch_feed_by_record(&record.id())?.key.name()),
        });
        let origins: BTreeMap<_, _> =
            opened.map(|origin| (segment_object::format_origin_hash(origin), origin)).collect();
        let mut failed = Vec::new();
        for feed_objects in objects.chunk_by(|left, right| left.origin_hash == right.origin_hash) {
            let origin = origins.get(&feed_objects[0].origin_hash).map(|origin| Ok(origin.to_string()));
            let origin = origin.unwrap_or_else(|| self.read_origin(&feed_objects[0]));
            let mut unsigned = None;
            for object in feed_objects {
                match origin.clone().and_then(|origin| self.import_object(&origin, object, &mut unsigned)) {
                    Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::InvalidInput) => {
                        tracing::error!("cannot recover {object}, whose entries must come from a peer: {error}");
                        failed.push(object);
                    }
                    other => other?,
                }
                // Uploading after each object means that the disk needs space for only a few segments.
                replica.store().run_maintenance()?;
                while self.upload_next_segments()? {}
            }
        }
        if objects.is_empty() && records.is_empty() {
            return Ok(());
        }
        self.require_another_copy(&failed)?;
        self.log_orphaned_records(&records)?;
        // The sweep can remove the objects that were read only once all their entries have moved again.
        self.seal_expired_segments(Duration::ZERO)
    }

    /// Reads a feed's origin from its first entry, so that the feed survives the loss of its opening record's object.
    fn read_origin(&self, first_object: &SegmentObject) -> Result<String> {
        let (_, blocks) = first_object.download(&self.archive.bucket)?;
        let body = blocks.first().and_then(|block| block.entries().next()?.body()).unwrap_or_default();
        let opened = metadata::parse_roster_records(body).into_iter().find_map(|record| match record.change() {
            Change::OpenFeed { feed, .. } => Some(feed.name().to_owned()),
            _ => None,
        });
        opened.ok_or_else(|| InvalidInput::MissingFeedOpening { key: first_object.to_string() }.into())
    }

    /// Fails if no peer can send what the `failed` objects held, because continuing would present a truncated log as
    /// complete.
    fn require_another_copy(&self, failed: &[&SegmentObject]) -> Result<()> {
        let store = self.replica.store();
        let bucket = self.archive.bucket.url();
        let is_stored = |object: &SegmentObject| store.list_feeds().iter().any(|feed| feed.contains_object(object));
        let has_no_peers = store.metadata().roster.members().iter().filter(|member| member.is_active()).count() <= 1;
        match failed.iter().find(|object| !is_stored(object)) {
            Some(object) if has_no_peers && !self.replica.accepts_loss => {
                Err(Refusal::UnrecoverableObject { url: format!("{bucket}/{object}") }.into())
            }
            _ => Ok(()),
        }
    }

    fn download_records(&self) -> Result<Vec<Record>> {
        let bucket = &self.archive.bucket;
        let mut records = Vec::new();
        for key in bucket.list(RECORDS_PREFIX)? {
            match bucket.get(&key)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
                Some(record) => records.push(record),
                None => tracing::error!("the object {}/{key} is not a record", bucket.url()),
            }
        }
        Ok(records)
    }

    /// Imports `object` into the feed `origin`. `unsigned` carries unsigned entries from one object to the next.
    fn import_object(
        &self,
        origin: &str,
        object: &SegmentObject,
        unsigned: &mut Option<UnsignedEntries>,
    ) -> Result<()> {
        let store = self.replica.store();
        if store.list_branches(origin).iter().any(|feed| feed.contains_object(object)) {
            return Ok(());
        }
        let (scan, blocks) = object.download(&self.archive.bucket)?;
        let start = scan.header.frontier.head();
        let (mut base, mut pending_blocks) = match unsigned.take_if(|entries| entries.end == start) {
            Some(entries) => (entries.base, entries.blocks),
            None => (start, Vec::new()),
        };
        pending_blocks.extend(blocks);
        for signed in scan.table.heads() {
            let covered_count = pending_blocks.partition_point(|block| block.indexes().end <= signed.head.size);
            let mut frames = Vec::new();
            block::encode_blocks(
                &mut frames,
                base.size,
                &block::collect_entries(&pending_blocks[..covered_count]),
                |_, _, _| {},
            );
            let chunk = Chunk {
                origin: origin.into(),
                base,
                signed_head: signed,
                frames: frames.into(),
                tombstone_records: Vec::new(),
            };
            let outcome = store.import_chunk(&chunk, &self.replica.public_key())?;
            if outcome == ImportOutcome::MissingBase {
                return Err(InvalidInput::MissingEarlierEntries { origin: origin.into(), index: base.size }.into());
            }
            pending_blocks.drain(..covered_count);
            base = signed.head;
        }
        if !pending_blocks.is_empty() {
            *unsigned = Some(UnsignedEntries { base, blocks: pending_blocks, end: scan.frontier.head() });
        }
        tracing::info!("recovered entries {} to {} of {origin}", object.span.start, object.span.end - 1);
        Ok(())
    }

    /// Logs those `records` whose own entries had not moved to the bucket, so that a lost disk undoes no erasure or
    /// retirement.
    fn log_orphaned_records(&self, records: &[Record]) -> Result<()> {
        let replica = &self.replica;
        let metadata = self.replica.store().metadata();
        let mut logged = BTreeSet::new();
        for feed in replica.store().list_feeds() {
            let mut indexes = Vec::new();
            feed.find_indexes(crate::index::IndexKey::METADATA, &mut indexes)?;
            for index in indexes {
                let stored = replica.store().read_entry(&feed, index)?;
                logged.extend(metadata::parse_roster_records(stored.body()).iter().map(Record::id));
            }
        }
        let is_orphan =
            |record: &&Record| !matches!(record.change(), Change::OpenFeed { .. }) && !logged.contains(&record.id());
        let orphans: Vec<_> =
            records.iter().filter(is_orphan).filter_map(|record| metadata.roster.get_record(&record.id())).collect();
        if orphans.is_empty() || !matches!(replica.get_role(), Some(Role::Witness | Role::Writer)) {
            return Ok(());
        }
        // Peers have not been asked yet whether they hold more of the replica's feed, so appending to it could fork it.
        if let Some(feed) = replica.get_own_feed() {
            feed.close();
        }
        for record in orphans {
            let entry = RosterEntry { records: vec![record.clone()] };
            replica.log_entry(metadata::ROSTER_KIND, replica.public_key().name(), &entry)?;
        }
        Ok(())
    }
}
