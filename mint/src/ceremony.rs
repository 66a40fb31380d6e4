//! The coordinator's part in a ceremony, which is single-decree Paxos over the next epoch's record.
//!
//! Owners' keys never reach a replica. An owner signs the freeze, and two owners sign the record that
//! [`Coordinator::plan_epoch`] returns. [`Coordinator::activate_epoch`] has the group endorse it, and [`post_check`]
//! shows that the new epoch rejects the old one's batches.

mod activation;
mod coordinator;
#[cfg(test)]
mod golden;
mod group;
mod inventory;
mod key_generation;
mod plan;
pub mod post_check;
mod quarantine;

pub use coordinator::Coordinator;
pub use quarantine::Quarantine;
