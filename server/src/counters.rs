//! The metrics that are updated as events occur. All others are computed from the status at each scrape.

use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};

/// Totals since the process started.
pub struct Counters {
    pub receipts: Counter,
    pub duplicates: Counter,
    pub failed_appends: Counter,
    pub append_seconds: Histogram,
    pub proofs: Counter,
    pub gossip_sent_bytes: Counter,
    pub scrubs: Counter,
    /// Rejected mints and redemptions, with the label `code`.
    pub refusals: Family<[(&'static str, String); 1], Counter>,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            receipts: Counter::default(),
            duplicates: Counter::default(),
            failed_appends: Counter::default(),
            // 250 µs to 8 s.
            append_seconds: Histogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            proofs: Counter::default(),
            gossip_sent_bytes: Counter::default(),
            scrubs: Counter::default(),
            refusals: Family::default(),
        }
    }
}
