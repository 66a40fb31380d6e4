//! Tests that run a replica in this process and call it over HTTP.

mod format_levels;
mod idempotency;
mod support;
