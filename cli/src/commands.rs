//! One module for each command or group of commands. Code that several of them share is at the crate's root.

pub mod append;
pub mod audit;
pub mod backup;
pub mod broker;
pub mod capability;
pub mod cases;
pub mod ceremony;
pub mod demo;
pub mod dev;
pub mod erase;
pub mod filters;
pub mod keygen;
pub mod members;
pub mod monitor;
pub mod owners;
pub mod policy;
pub mod proof;
pub mod query;
pub mod requests;
pub mod serve;
pub mod shards;
pub mod signer;
pub mod status;
pub mod tokens;
pub mod verify;
