//! System tests of one replica's HTTP API, run against the real binary.

mod access;
mod feeds;
mod lifecycle;
mod limits;
mod load;
mod receipts;
mod scopes;
mod support;
mod tls;
