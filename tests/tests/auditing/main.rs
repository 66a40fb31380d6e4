//! What auditors and CI rely on: queries, evidence, monitoring, erasure and cases.

mod brute_force;
mod cases;
mod completeness;
mod erasure;
mod mock;
mod monitor;
mod queries;
mod signing;
mod streams;
mod support;
