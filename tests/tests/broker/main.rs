//! System tests of the broker, with real processes and a real PostgreSQL server.

mod approval;
mod escapes;
mod failures;
mod fault_proxy;
mod leases;
mod mcp;
mod requests;
mod results;
mod sandbox;
mod sealed;
mod setup;
mod support;
mod tickets;
