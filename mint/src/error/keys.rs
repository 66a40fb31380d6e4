//! Errors of the key stores. An operator can fix each of them, and no message holds a secret.

use std::{io, time::Duration};

use counterfoil_api::format_root_cause;

/// A failure to create, open or use a key.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the key store did not respond within {timeout:?}")]
    Timeout { timeout: Duration },
    #[error("cannot start a key store thread")]
    SpawnThread(#[source] io::Error),
    #[error("the key store thread panicked")]
    ThreadPanicked,
    #[error("the key store has replaced key {expected_id} with another of the same name; restore the original")]
    KeyReplaced { expected_id: String },
    #[error("key {key:?} is not an Ed25519 key")]
    NotEd25519 { key: String },

    #[error("this replica lacks the file {file_name}; start a replica that has it, or restore it from a backup")]
    FileMissing { file_name: String },
    #[error("{file_name} is not a key of shard {shard}")]
    NotShardKey { file_name: String, shard: String },
    #[error("the data directory has {limit} signer key files, which is the limit; remove those of past epochs")]
    TooManyFiles { limit: usize },
    #[error("a peer sent a key other than the requested key {public_key}")]
    WrongKeyFromPeer { public_key: String },

    #[error("no PKCS#11 module is configured; start this replica with --pkcs11-module")]
    Pkcs11NotConfigured,
    /// cryptoki's messages repeat their sources, so only the root cause is shown.
    #[error("a PKCS#11 call failed: {}", format_root_cause(.0))]
    Pkcs11(cryptoki::error::Error),
    #[error("no PKCS#11 token has the label {token_label:?}")]
    TokenNotFound { token_label: String },
    #[error("the PIN is wrong for PKCS#11 token {token_label:?}; correct the PIN file, and restart the replica")]
    WrongPin { token_label: String },
    #[error("the PKCS#11 token has no key with the label {label:?}")]
    LabelNotFound { label: String },
    #[error("the PKCS#11 token has several keys with the label {label:?}")]
    AmbiguousLabel { label: String },

    #[error("this build has no KMS support; install with `--features kms`")]
    KmsNotBuilt,
    /// The SDK's outer errors only name its layers, so only the root cause is kept.
    #[error("KMS operation {operation} failed: {root_cause}")]
    Kms { operation: &'static str, root_cause: String },
    #[error("KMS operation {operation} returned no result")]
    KmsEmptyResponse { operation: &'static str },
    #[error("KMS key {key_id:?} does not have the spec {expected_spec}, which the purpose needs")]
    KmsWrongSpec { key_id: String, expected_spec: String },

    #[error("a FROST operation failed")]
    Frost(#[from] frost_ed25519::Error),
    #[error("the FROST share in {file_name} is corrupt, or has the format of a later version")]
    InvalidShareFile { file_name: String },
    #[error("too few holders of the FROST key are up and hold the feed; {threshold} must sign")]
    TooFewHolders { threshold: u16 },
    #[error("cannot decode the batch that follows entry {base_size}, so its FROST share is not given")]
    UnreadableBatch { base_size: u64 },
    #[error("the clocks of the minter and of FROST key holder {holder} differ by more than {limit:?}")]
    ClockSkew { holder: String, limit: Duration },

    #[error("the FROST key generation session is not in progress")]
    DkgSessionNotFound,
    #[error("the coordinator of the FROST key generation changed this holder's package")]
    DkgPackageChanged,
    #[error("the FROST key generation cannot finish before this holder has dealt its shares")]
    DkgNotDealt,
    #[error("{sender} sent a FROST key generation share, but is not a holder")]
    DkgSenderNotHolder { sender: String },
    #[error("every holder must be up to generate a FROST key, but only {responded_count} of {holder_count} responded")]
    DkgHolderMissing { responded_count: usize, holder_count: usize },
    #[error("the holders did not all generate the same FROST key")]
    DkgKeyMismatch,
}

impl From<cryptoki::error::Error> for KeyError {
    fn from(error: cryptoki::error::Error) -> Self {
        Self::Pkcs11(error)
    }
}
