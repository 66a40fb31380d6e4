//! The signer's commands, routes and key stores, on real processes.

mod key_stores;
#[cfg(feature = "kms")]
mod kms;
mod requests;
mod support;
mod threshold;
