//! System tests of the web console, in Chromium against real replicas.

mod accessibility;
mod approvals;
mod browser;
mod cases;
mod cluster;
mod receipt;
mod safety;
mod search;
mod shards;
mod sign_in;
mod support;
