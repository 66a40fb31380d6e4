//! Fork evidence, and a witness's refusal to cosign a second history.

use counterfoil_verify::{
    Error, Hash, Head, Policy, SignedCheckpoint,
    error::{ForkError, Format, Unsupported},
    fork::{self, Fork},
    merkle,
    witness::{AddCheckpointRequest, WitnessError},
};

use crate::{
    assert_fails,
    fixture::{Cluster, Replica, build_leaves, compute_head, derive_key_from_secret, sign_checkpoint},
};

/// A policy that was pinned before `writer` opened its feed.
struct ForkFixture {
    writer: Replica,
    cluster: Cluster,
    policy: Policy,
}

impl ForkFixture {
    fn new() -> Self {
        let mut cluster = Cluster::new("owner", &[&Replica::new("a"), &Replica::new("b")]);
        let policy = cluster.build_policy();
        let writer = Replica::new("b").with_feed("second feed");
        cluster.records.push(writer.sign_feed_opening());
        Self { writer, cluster, policy }
    }

    fn build_evidence(&self, shorter_leaves: &[Hash], mut longer_leaves: &[Hash]) -> Fork {
        let shorter_head = compute_head(shorter_leaves);
        let longer_head = compute_head(longer_leaves);
        Fork {
            format: fork::FORMAT.into(),
            records: self.cluster.build_roster().get_trust_chain(self.writer.origin()),
            shorter: sign_checkpoint(&self.writer.feed_key, shorter_head, &[]),
            longer: sign_checkpoint(&self.writer.feed_key, longer_head, &[]),
            other_root: merkle::compute_root(&longer_leaves[..shorter_leaves.len()]),
            proof: merkle::prove_consistency(&mut longer_leaves, shorter_head.size, longer_head.size).unwrap(),
        }
    }
}

fn build_altered_leaves(leaf_count: u64, altered_index: usize) -> Vec<Hash> {
    let mut leaves = build_leaves(leaf_count);
    leaves[altered_index] = Hash::digest("altered");
    leaves
}

#[test]
fn fork_is_proved_at_every_pair_of_sizes_and_an_honest_feed_at_none() {
    let fixture = ForkFixture::new();
    for new_size in 1..=9 {
        for old_size in 1..=new_size {
            let new_leaves = build_leaves(new_size);
            let fork = fixture.build_evidence(&build_altered_leaves(old_size, old_size as usize / 2), &new_leaves);
            let decoded: Fork = serde_json::from_str(&serde_json::to_string(&fork).unwrap()).unwrap();
            assert_eq!(fixture.policy.verify_fork(&decoded).as_ref(), Ok(fixture.writer.feed_key.verifier()));
            let honest = fixture.build_evidence(&build_leaves(old_size), &new_leaves);
            assert_fails!(fixture.policy.verify_fork(&honest), Error::NotAFork(ForkError::Consistent { .. }));
        }
    }
}

#[test]
fn invalid_consistency_proof_is_not_evidence_of_a_fork() {
    let fixture = ForkFixture::new();
    for (old_size, new_size) in [(3, 7), (4, 7), (7, 7)] {
        let honest = fixture.build_evidence(&build_leaves(old_size), &build_leaves(new_size));
        let fabricated = fixture.build_evidence(&build_leaves(old_size), &build_altered_leaves(new_size, 0));
        for false_evidence in [
            Fork { other_root: fabricated.other_root, ..honest.clone() },
            Fork { longer: honest.longer.clone(), ..fabricated.clone() },
            Fork { proof: vec![Hash::default(); 3], ..honest.clone() },
        ] {
            assert_fails!(fixture.policy.verify_fork(&false_evidence), Error::Inconsistent(_));
        }
    }
    let honest = fixture.build_evidence(&build_leaves(3), &build_leaves(7));
    let swapped = Fork {
        shorter: honest.longer.clone(),
        longer: honest.shorter.clone(),
        other_root: honest.shorter.head().root,
        proof: vec![],
        ..honest
    };
    assert_fails!(fixture.policy.verify_fork(&swapped), Error::Inconsistent(_));
}

#[test]
fn both_checkpoints_must_be_signed_by_one_trusted_feed() {
    let fixture = ForkFixture::new();
    let genuine = fixture.build_evidence(&build_altered_leaves(3, 0), &build_leaves(7));
    let verify = |fork| fixture.policy.verify_fork(&fork);
    let impostor_key = derive_key_from_secret(fixture.writer.origin(), "impostor");
    let forge = |checkpoint: &SignedCheckpoint| sign_checkpoint(&impostor_key, checkpoint.head(), &[]);
    assert_fails!(verify(Fork { shorter: forge(&genuine.shorter), ..genuine.clone() }), Error::Unsigned(_));
    assert_fails!(verify(Fork { longer: forge(&genuine.longer), ..genuine.clone() }), Error::Unsigned(_));
    let other_feed = sign_checkpoint(&Replica::new("b").feed_key, genuine.longer.head(), &[]);
    assert_fails!(
        verify(Fork { longer: other_feed, ..genuine.clone() }),
        Error::NotAFork(ForkError::DifferentOrigins(..))
    );
    assert_fails!(verify(Fork { records: vec![], ..genuine.clone() }), Error::UnknownLog(_));
    assert_fails!(
        verify(Fork { format: "counterfoil/fork/v2".into(), ..genuine }),
        Error::Unsupported(Unsupported::Version(Format::Fork))
    );
}

#[test]
fn witness_accepts_only_a_signed_extension_of_its_last_cosigned_head() {
    let writer = Replica::new("a");
    let unknown_key = Replica::new("unknown").feed_key;
    let impostor_key = derive_key_from_secret(writer.origin(), "impostor");
    let policy = Cluster::new("owner", &[&writer]).build_policy();
    let leaves = build_leaves(7);
    let latest = compute_head(&leaves[..3]);
    let validate = |key, old_size, mut leaves: &[Hash], latest| {
        let checkpoint = sign_checkpoint(key, compute_head(leaves), &[]);
        let proof = merkle::prove_consistency(&mut leaves, old_size, checkpoint.head().size).unwrap();
        AddCheckpointRequest { old_size, proof, checkpoint }.validate(&policy, &latest)
    };
    assert_eq!(validate(&writer.feed_key, 3, &leaves, latest), Ok(()));
    assert_eq!(validate(&writer.feed_key, 0, &leaves, Head::empty()), Ok(()));
    assert_fails!(validate(&unknown_key, 3, &leaves, latest), WitnessError::UnknownLog);
    assert_fails!(validate(&impostor_key, 3, &leaves, latest), WitnessError::NotSigned(_));
    assert_fails!(validate(&writer.feed_key, 8, &leaves, latest), WitnessError::OldSizeTooLarge);
    assert_fails!(validate(&writer.feed_key, 0, &leaves, latest), WitnessError::SizeConflict(3));
    for tree_size in [3, 7] {
        let altered_leaves = build_altered_leaves(tree_size, 1);
        assert_fails!(validate(&writer.feed_key, 3, &altered_leaves, latest), WitnessError::Inconsistent(_));
    }
}
