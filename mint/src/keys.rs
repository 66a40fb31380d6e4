//! Signing keys: bytes in, signature out.
//!
//! A key is in a file, a PKCS#11 token or AWS KMS. The key of a shard's feed may also be a FROST threshold key.
//! This module decides nothing about what may be signed.

mod backend;
pub mod dkg;
pub mod file;
pub mod frost;
#[cfg(feature = "kms")]
mod kms;
mod pkcs11;
mod store;

pub use backend::{BackendKey, KeyUsage, format_key_id, get_key_id_suffix};
pub use pkcs11::Pkcs11Config;
pub use store::KeyStore;
