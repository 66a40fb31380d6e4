//! Running a query over replayed blocks.

use counterfoil_client::{ErrorKind, blocking::Client};
use counterfoil_log::block::{Block, LeafHeaderReader};
use counterfoil_verify::{Hash, leaf::Time, query::Query, receipt};
use rayon::prelude::*;

use crate::Result;

/// A placement that matches a query.
pub(super) struct Match {
    /// The index of its feed in the replay.
    pub feed_index: usize,
    /// Its index in that feed.
    pub entry_index: u64,
    pub time: Time,
    pub writer: Box<str>,
    pub id: Hash,
    /// True if it matches only because the query's anchor lists it in `refs`.
    pub needs_anchor: bool,
}

/// Collects the placements that match a query, and the placements of the query's anchor: the receipt whose `refs` it
/// follows.
pub(super) struct Matcher {
    /// The query, without its anchor's `refs`.
    pub query: Query,
    /// The query, with its anchor's `refs` if the replica returned the anchor.
    resolved_query: Query,
    /// A query for the anchor itself, if there is one.
    anchor_query: Option<Query>,
    /// True if the replica responded that it does not have the anchor.
    pub is_anchor_denied: bool,
    pub matches: Vec<Match>,
    pub anchor_matches: Vec<Match>,
}

impl Matcher {
    /// Prepares `claimed_query`, and fetches its anchor from the client's replica.
    pub fn new(client: &Client, claimed_query: &Query) -> Result<Self> {
        // A bundle's query is resolved with whatever anchor the server chose to include. Its parameters are not.
        let query = Query::try_from(claimed_query.to_parameters())?;
        let mut resolved_query = query.clone();
        let mut anchor_query = None;
        let mut is_anchor_denied = false;
        if let Some(anchor) = query.anchor() {
            anchor_query = Some(Query::try_from(vec![("id".to_owned(), anchor.id.to_string())])?);
            match client.get_receipt(anchor.id) {
                Ok(logged) => resolved_query.resolve_anchor(logged.receipt.get().as_bytes())?,
                Err(error) if error.kind() == ErrorKind::NotFound => is_anchor_denied = true,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self {
            query,
            resolved_query,
            anchor_query,
            is_anchor_denied,
            matches: Vec::new(),
            anchor_matches: Vec::new(),
        })
    }

    /// Adds the matches in `blocks`, which belong to the feed at `feed_index`.
    pub fn scan_blocks(&mut self, feed_index: usize, blocks: &[Block]) {
        self.matches.extend(find_matches(&self.query, &self.resolved_query, feed_index, blocks));
        if let Some(anchor_query) = &self.anchor_query {
            self.anchor_matches.extend(find_matches(anchor_query, anchor_query, feed_index, blocks));
        }
    }
}

fn find_matches(query: &Query, resolved_query: &Query, feed_index: usize, blocks: &[Block]) -> Vec<Match> {
    blocks.par_iter().flat_map_iter(|block| find_block_matches(query, resolved_query, feed_index, block)).collect()
}

fn find_block_matches(query: &Query, resolved_query: &Query, feed_index: usize, block: &Block) -> Vec<Match> {
    let mut header_reader = LeafHeaderReader::default();
    let mut matches = Vec::new();
    for (entry, entry_index) in block.entries().zip(block.indexes()) {
        if let Some(header) = header_reader.read(&entry)
            && let Some(body) = entry.body()
            && query.matches_leaf_header(&header)
            && resolved_query.matches_body(body)
            && let Ok(id) = receipt::id(body)
        {
            let needs_anchor = query.anchor().is_some() && !query.matches_body(body);
            let writer = header.writer.into();
            matches.push(Match { feed_index, entry_index, time: header.time, writer, id, needs_anchor });
        }
    }
    matches
}
