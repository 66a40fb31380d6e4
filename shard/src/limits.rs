//! The size limits of a shard's state and inputs.
//!
//! Members enforce these limits when they replay a feed, so they are part of the format. The limits on the signer's
//! state are chosen so that the whole state fits in the entry that opens the next epoch.

/// Maximum number of unexpired capabilities. A shard at this limit mints no more.
pub const MAX_LIVE_GRANTS: usize = 4 << 20;
/// Maximum number of requests that are held or waiting in inboxes.
pub const MAX_PENDING_REQUESTS: usize = 1024;
/// Maximum number of requesters, including retired ones.
pub const MAX_REQUESTER_RECORDS: usize = 256;
/// Maximum number of purposes, including retired ones.
pub const MAX_PURPOSE_RECORDS: usize = 64;
/// Maximum number of former keys of one purpose.
pub const MAX_FORMER_KEYS: usize = 32;
/// Maximum number of destinations remembered for one purpose. The oldest is evicted first.
pub const MAX_KNOWN_DESTINATIONS: usize = 128;
/// Maximum number of approved policy files.
pub const MAX_POLICIES: usize = 64;

/// Maximum size of a register's text.
pub const MAX_REGISTER_BYTES: usize = 64 << 10;
/// Maximum number of characters in a register that JSON escapes. The next epoch's first entry escapes each of them
/// more than once.
pub const MAX_REGISTER_ESCAPES: usize = MAX_REGISTER_BYTES / 4;
/// Maximum number of purposes in one register.
pub const MAX_REGISTER_PURPOSES: usize = 32;
/// Maximum length of a checkpoint purpose's origin.
pub const MAX_ORIGIN_BYTES: usize = 200;

/// Maximum length of a request's destination.
pub const MAX_DESTINATION_BYTES: usize = 256;
/// Maximum length of the name of a capability holder's key.
pub const MAX_HOLDER_NAME_BYTES: usize = 128;
/// Maximum length of a consistency proof.
pub const MAX_PROOF_HASHES: usize = 63;
/// Maximum size of a MAC's input.
pub const MAX_MAC_BYTES: usize = 4096;
