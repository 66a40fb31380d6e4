//! Registering a labelled metric family from samples that are computed at scrape time.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

/// The name and value of each label of a sample.
pub type Labels = Vec<(&'static str, String)>;
/// One value of a family, with its labels.
pub type Sample = (Labels, u64);

/// Returns the label `name` with `value`.
pub fn to_label(name: &'static str, value: impl ToString) -> (&'static str, String) {
    (name, value.to_string())
}

/// Registers the gauge family `name` with `samples`.
pub fn register_gauges(registry: &mut Registry, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).set(value as i64);
    }
    registry.register(name, help, family);
}

/// Registers the counter family `name` with `samples`.
pub fn register_counters(registry: &mut Registry, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
    let family = Family::<Labels, Counter>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).inc_by(value);
    }
    registry.register(name, help, family);
}
