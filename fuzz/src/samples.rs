//! Valid values that the targets build seeds from and verify inputs against.

use std::sync::LazyLock;

use counterfoil_verify::{Hash, Policy, Proof, SigningKey, leaf::Time};

/// The value of every clock.
pub const NOW: Time = Time(1_800_000_000_000);
/// JSON receipts, one per line.
pub const RECEIPTS: &str = include_str!("../../cli/samples/agent-actions.jsonl");
pub static POLICY: LazyLock<Policy> =
    LazyLock::new(|| include_str!("../../verify/example/trust.policy").parse().unwrap());
/// A proof that is valid under [`POLICY`].
pub static PROOF: LazyLock<Proof> =
    LazyLock::new(|| include_str!("../../verify/example/refund.tlog-proof").parse().unwrap());

/// Returns a key named `name`, whose seed is the hash of the name.
pub fn derive_key(name: &str) -> SigningKey {
    SigningKey::from_seed(name, &Hash::digest(name).0).unwrap()
}
