//! Deterministic keys and epoch records.

use counterfoil_verify::{
    Hash, SigningKey,
    leaf::Time,
    record::{Change, OwnerCommand, Record},
    shard::{Custody, Epoch, EpochMember, EpochNumber, Fence, FencingToken, Thresholds},
};

/// The time of every record that this module builds.
pub const START_TIME: Time = Time(1_800_000_000_000);

/// Derives a signing key from `name` alone.
pub fn derive_key(name: &str) -> SigningKey {
    SigningKey::from_seed(name, &Hash::digest(name).0).expect("the key name is valid")
}

/// Builds the first owner record, whose owners are `ada` and `bo`.
pub fn build_owners_record() -> Record {
    let owners = ["ada", "bo"].map(|name| derive_key(name).verifier().clone()).into();
    sign_with_both_owners(Change::Owners { previous: vec![], owners, recovery: None, retained_commands: vec![] })
}

/// Builds a record of `change` that `ada` and `bo` have signed.
pub fn sign_with_both_owners(change: Change) -> Record {
    Record::new(START_TIME, change).signed_with(&derive_key("ada")).signed_with(&derive_key("bo"))
}

/// Builds an epoch of the shard `main` with the members `a`, `b` and `c`, of which only `a` can mint.
pub fn build_epoch(number: u64, token: u64, previous: Option<Hash>) -> Epoch {
    let build_member = |name: &str| EpochMember {
        name: name.into(),
        witness: derive_key(name).cosignature_verifier(),
        can_mint: name == "a",
        boot_id: None,
    };
    Epoch {
        shard: "main".into(),
        epoch: EpochNumber(number),
        token: FencingToken(token),
        previous,
        overrules: vec![],
        forced: false,
        reason: "A test needs it.".into(),
        key: derive_key("shard").verifier().clone(),
        custody: Custody::File,
        fence: Fence::Embedded,
        group: ["a", "b", "c"].map(build_member).into(),
        thresholds: Thresholds { m_code: 1, n_code: 1, m_pol: 2, n_pol: 2 },
        directive_signers: ["ada", "bo"].map(|name| derive_key(name).verifier().clone()).into(),
        cut: vec![],
        state: None,
        evidence: vec![],
        unchecked: vec![],
    }
}

/// Builds the record in which both owners start `epoch`.
pub fn build_epoch_record(epoch: Epoch) -> Record {
    sign_with_both_owners(Change::Command {
        owner_record: build_owners_record().id(),
        command: OwnerCommand::Epoch(epoch.into()),
    })
}
