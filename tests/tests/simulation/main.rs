//! Simulation tests of replication: random scenarios, and a scripted scenario for each guarantee.

mod byzantine;
mod cosigning;
mod forks;
mod membership;
mod merge_laws;
mod repair;
mod seeds;
mod support;
mod traffic;
