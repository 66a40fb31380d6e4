//! Clusters of real processes on loopback.

mod dev;
mod failover;
mod members;
mod owners;
mod quorum;
mod recovery;
mod support;
mod tokens;
mod witness;
