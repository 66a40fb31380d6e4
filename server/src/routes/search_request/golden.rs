//! Golden test for query cursors. A client may send a cursor to a replica of another version.

use counterfoil_api::SortOrder;
use counterfoil_log::search::{HeadRef, HeadRefSet};
use counterfoil_verify::{Hash, Head, leaf::Time, query::Query};

use super::{SearchRequest, cursor::Cursor};
use crate::golden::assert_golden;

fn build_head_ref(origin: &str, size: u8) -> HeadRef {
    HeadRef::new(origin, &Head { size: size.into(), root: Hash([size; 32]) })
}

#[test]
fn cursor_matches_golden() {
    let time = Time(1_800_000_000_123);
    let mut query = Query::default();
    query.add_filter("writer", "ci", time).unwrap();
    query.add_filter("from", "24h", time).unwrap();
    let request = SearchRequest {
        query,
        evaluated_at: time,
        as_of: HeadRefSet::from_iter([build_head_ref("alpha", 30), build_head_ref("beta", 40)]),
        since: HeadRefSet::from_iter([build_head_ref("alpha", 10)]),
        order: SortOrder::Newest,
        positions: None,
    };
    let decoded = Cursor::parse(&assert_golden("cursor.txt", &request.encode_cursor(&[21, 32]))).unwrap();
    assert_eq!(decoded.evaluated_at, time);
    assert_eq!(decoded.fingerprint, request.compute_fingerprint());
    assert_eq!(decoded.as_of, request.as_of);
    assert_eq!(decoded.since, request.since);
    assert_eq!(decoded.positions, [21, 32]);
}
