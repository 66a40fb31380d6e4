//! Tests of the ledger's and the signer's rules, on a virtual clock. They start no process and write no log.

mod admission;
mod directives;
mod fixture;
mod ledger;
mod machines;
mod register;
mod requests;
mod succession;

/// The user documentation, which shows the register's template and the state machines.
const SIGNER_DOCS: &str = include_str!("../../../docs/signer.md");
