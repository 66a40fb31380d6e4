//! The values of a leaf's `kind` field that this crate interprets.

/// The kind of an ordinary receipt.
pub const RECEIPT_KIND: &str = "receipt";
/// The kind of a receipt that has an `outcome`.
pub const DECISION_KIND: &str = "decision";
/// The kind of a shard entry that grants a capability.
pub const MINT_KIND: &str = "mint";
/// The kind of a shard entry that redeems a capability.
pub const REDEMPTION_KIND: &str = "redemption";
/// The kind of every other shard entry: traces, directives and changes of minter.
pub const SIGNER_KIND: &str = "signer";

/// Returns true if entries of `kind` are user receipts, which have ids and can be erased.
pub fn is_receipt_kind(kind: &str) -> bool {
    kind == RECEIPT_KIND || kind == DECISION_KIND
}

/// Returns true if entries of `kind` belong in a shard's feed. They have ids and cannot be erased.
pub fn is_shard_kind(kind: &str) -> bool {
    [MINT_KIND, REDEMPTION_KIND, SIGNER_KIND].contains(&kind)
}

/// Returns true if entries of `kind` have ids and can be queried: receipts and shard entries.
pub fn is_searchable_kind(kind: &str) -> bool {
    is_receipt_kind(kind) || is_shard_kind(kind)
}
