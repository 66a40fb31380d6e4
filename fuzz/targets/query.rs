//! Queries, as lines of `name=value`. A bundle stores its query as text, so every query must survive a round trip.
#![no_main]

use counterfoil_fuzz::{
    corpus::write_seeds,
    samples::{NOW, RECEIPTS},
};
use counterfoil_verify::{
    Hash,
    query::{self, Query},
};

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| fuzz_query(&String::from_utf8_lossy(data)));

fn fuzz_query(text: &str) {
    let _ = query::parse_duration(text);
    let mut query = Query::default();
    for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
        let Ok(()) = query.add_filter(name, value, NOW) else { return };
    }
    assert_eq!(Query::try_from(query.to_parameters()).as_ref(), Ok(&query));
    // The last line of the input is also used as a receipt.
    for body in RECEIPTS.lines().take(1).chain(text.lines().last()) {
        let _ = query.matches_body(body.as_bytes());
    }
}

fn seed_corpus() {
    let id = Hash::default();
    let queries = [
        "where=actor^=agent\nwhere=a\\ b=1.0\ntext=İß\n{\"actor\":\"agent\",\"a b\":[1,\"İSS\"]}".into(),
        "where=at<=2027-01-02\nwhere=at>0000-01-02T09:00:00+01:00\nwhere=n>=-1e3\n{\"at\":\"2027-01-01\",\"n\":2}"
            .into(),
        "from=7d\nto=9999-12-30T09:00:00.5Z\nwriter=ci\nkind=decision".into(),
        format!("older_than=9999-12-31\nid={id}\nrefs={id}\nrelated={id}"),
        format!("text={}", "İ".repeat(4000)),
        format!("where={}a=1", "!".repeat(8000)),
    ];
    write_seeds("query", queries);
}
