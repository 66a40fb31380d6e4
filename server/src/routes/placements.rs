//! Selecting the placements that a tombstone would erase.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use counterfoil_api::PlacementSelection;
use counterfoil_verify::{Checkpoint, record::Placements};

use super::{
    parameters::{Filters, HeadRange, ParameterList},
    search_request::{SearchRequest, parse_search_request, run_query},
};
use crate::{app::App, auth::Reader, problem::Problem};

/// The number of index ranges that fit in one tombstone's entry.
const MAX_RANGE_COUNT: usize = 25_000;

/// Identifies the placements that a tombstone names under one checkpoint.
///
/// A tombstone applies only once a replica has the head that it names. Sealed entries are grouped apart from the rest,
/// and each group names the smallest head that covers it, so the tombstone still applies to them if the end of the
/// feed is lost with its disk.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    /// An index into the heads of the search's scope.
    head_index: usize,
    is_sealed: bool,
}

/// List every placement that matches, in the form that a tombstone uses. Nothing is erased.
#[utoipa::path(
    get, path = "/v1/placements", params(Filters, HeadRange),
    responses((status = 200, description = "The placements", body = PlacementSelection)),
)]
pub async fn select_placements(
    _: Reader,
    State(app): State<Arc<App>>,
    parameters: ParameterList,
) -> Result<Json<PlacementSelection>, Problem> {
    let request = parse_search_request(&app, parameters)?;
    run_query(&app, move |app| build_selection(app, &request)).await.map(Json)
}

fn build_selection(app: &App, request: &SearchRequest) -> Result<PlacementSelection, Problem> {
    let mut search = request.start_search(app)?;
    let mut groups = BTreeMap::<GroupKey, Vec<(u64, u64)>>::new();
    let mut receipt_count = 0;
    let mut partial_count = 0;
    let mut range_count = 0;
    while range_count < MAX_RANGE_COUNT {
        let Some(hit) = search.next_hit()? else { break };
        let mut is_partial = false;
        for entry in &hit.placements {
            if !request.query.matches_leaf_header(&entry.header()) {
                is_partial = true;
                continue;
            }
            let key = GroupKey {
                head_index: search.scope().find_covering_head(entry).unwrap_or(hit.head_index),
                is_sealed: entry.index < entry.feed.sealed_size(),
            };
            let is_new_range = insert_index(groups.entry(key).or_default(), entry.index);
            range_count += usize::from(is_new_range);
        }
        receipt_count += 1;
        partial_count += u64::from(is_partial);
    }
    let more = search.next_hit()?.is_some();

    let mut placements = Vec::with_capacity(groups.len());
    for (key, indexes) in groups {
        let (feed, _) = &search.scope().heads[key.head_index];
        let covering_size = indexes.iter().map(|(_, end)| *end).max().unwrap_or_default();
        let checkpoint = Checkpoint { origin: feed.origin().to_string(), head: feed.compute_head(covering_size)? };
        placements.push(Placements { checkpoint, indexes });
    }
    Ok(PlacementSelection { receipts: receipt_count, placements, partly: partial_count, more })
}

/// Adds `index` to `ranges`, which are half-open and ascending. Returns true if that needed a new range.
fn insert_index(ranges: &mut Vec<(u64, u64)>, index: u64) -> bool {
    let position = ranges.partition_point(|(_, end)| *end < index);
    if let Some((start, end)) = ranges.get_mut(position)
        && *start <= index
    {
        *end = (index + 1).max(*end);
        return false;
    }
    ranges.insert(position, (index, index + 1));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_and_repeated_indexes_share_a_range() {
        let mut ranges = Vec::new();
        let is_new_range = [5, 6, 5, 9, 1].map(|index| insert_index(&mut ranges, index));
        assert_eq!(is_new_range, [true, false, false, true, true]);
        assert_eq!(ranges, [(1, 2), (5, 7), (9, 10)]);
    }
}
