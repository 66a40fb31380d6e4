//! Messages and remote calls between replicas, over the links that the server keeps for gossip.

pub(crate) mod error;
#[cfg(test)]
mod golden;
pub(crate) mod link;
pub(crate) mod network;
pub(crate) mod request;
pub(crate) mod routes;
pub mod wire;
