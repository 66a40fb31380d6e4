//! Merkle trees, compared with a literal implementation of RFC 6962.

use counterfoil_verify::{
    Checkpoint, Error, Hash, Head,
    checkpoint::compute_superroot,
    error::ConsistencyError,
    merkle::{self, Frontier},
};
use proptest::{prelude::*, sample::Index};
use sha2::{Digest, Sha256};

use crate::{
    assert_fails, build_proptest_config,
    fixture::{build_leaves, compute_head},
};

fn split_tree(leaves: &[Hash]) -> (&[Hash], &[Hash]) {
    leaves.split_at(leaves.len().next_power_of_two() / 2)
}

/// `MTH`, from section 2.1.
fn compute_reference_root(leaves: &[Hash]) -> Hash {
    match leaves {
        [] => Hash(Sha256::digest([]).into()),
        [leaf] => *leaf,
        _ => {
            let (left, right) = split_tree(leaves);
            let preimage = [&[1][..], &compute_reference_root(left).0, &compute_reference_root(right).0].concat();
            Hash(Sha256::digest(preimage).into())
        }
    }
}

fn append_root(mut proof: Vec<Hash>, sibling_leaves: &[Hash]) -> Vec<Hash> {
    proof.push(compute_reference_root(sibling_leaves));
    proof
}

/// `PATH`, from section 2.1.1.
fn compute_reference_path(index: usize, leaves: &[Hash]) -> Vec<Hash> {
    match split_tree(leaves) {
        ([], _) => vec![],
        (left, right) if index < left.len() => append_root(compute_reference_path(index, left), right),
        (left, right) => append_root(compute_reference_path(index - left.len(), right), left),
    }
}

/// `SUBPROOF`, from section 2.1.2.
fn compute_reference_subproof(old_size: usize, leaves: &[Hash], is_whole_old_tree: bool) -> Vec<Hash> {
    if old_size == leaves.len() {
        return if is_whole_old_tree { vec![] } else { vec![compute_reference_root(leaves)] };
    }
    let (left, right) = split_tree(leaves);
    if old_size <= left.len() {
        append_root(compute_reference_subproof(old_size, left, is_whole_old_tree), right)
    } else {
        append_root(compute_reference_subproof(old_size - left.len(), right, false), left)
    }
}

/// Returns copies of `proof` with one hash replaced, removed or inserted, at each index.
fn generate_mutations(proof: &[Hash]) -> Vec<Vec<Hash>> {
    let other = [Hash::digest("other")];
    let mut mutations = Vec::new();
    for index in 0..=proof.len() {
        let (before, rest) = proof.split_at(index);
        mutations.push([before, &other, rest].concat());
        if let [_, after @ ..] = rest {
            mutations.push([before, &other, after].concat());
            mutations.push([before, after].concat());
        }
    }
    mutations
}

fn check_inclusion_proof(mut leaves: &[Hash], index: u64) {
    let head = Head { size: leaves.len() as u64, root: compute_reference_root(leaves) };
    let leaf = leaves[index as usize];
    let path = merkle::prove_inclusion(&mut leaves, index, head.size).unwrap();
    assert_eq!(path, compute_reference_path(index as usize, leaves));
    merkle::verify_inclusion(leaf, index, &head, &path).unwrap();
    for mutated in generate_mutations(&path) {
        assert_fails!(merkle::verify_inclusion(leaf, index, &head, &mutated), Error::NotIncluded(_));
    }
    for wrong_index in [index ^ 1, index + head.size, u64::MAX] {
        assert_fails!(merkle::verify_inclusion(leaf, wrong_index, &head, &path), Error::NotIncluded(_));
    }
}

fn check_consistency_proof(mut leaves: &[Hash], old_size: u64) {
    let old = compute_head(&leaves[..old_size as usize]);
    let new = Head { size: leaves.len() as u64, root: compute_reference_root(leaves) };
    let proof = merkle::prove_consistency(&mut leaves, old.size, new.size).unwrap();
    assert_eq!(proof, compute_reference_subproof(old_size as usize, leaves, true));
    merkle::verify_consistency(&old, &new, &proof).unwrap();
    for mutated in generate_mutations(&proof) {
        assert_fails!(merkle::verify_consistency(&old, &new, &mutated), Error::Inconsistent(_));
    }
    let root = Hash::digest("another root");
    assert_fails!(merkle::verify_consistency(&Head { root, ..old }, &new, &proof), Error::Inconsistent(_));
    assert_fails!(merkle::verify_consistency(&old, &Head { root, ..new }, &proof), Error::Inconsistent(_));
}

#[test]
fn every_proof_in_small_trees_matches_the_rfc_and_fails_once_mutated() {
    for tree_size in 1..=40 {
        let leaves = build_leaves(tree_size);
        for index in 0..tree_size {
            check_inclusion_proof(&leaves, index);
            check_consistency_proof(&leaves, index + 1);
        }
    }
}

#[test]
fn frontier_has_the_rfc_root_at_every_size() {
    let leaves = build_leaves(300);
    let mut frontier = Frontier::default();
    for (size, leaf) in leaves.iter().enumerate() {
        assert_eq!(frontier.head(), Head { size: size as u64, root: compute_reference_root(&leaves[..size]) });
        assert_eq!(Frontier::from_nodes(&mut leaves.as_slice(), size as u64).unwrap(), frontier);
        frontier.push(*leaf);
    }
}

#[test]
fn any_tree_extends_the_empty_tree_with_an_empty_proof() {
    let empty = Head::empty();
    let head = compute_head(&build_leaves(3));
    assert_eq!(merkle::verify_extension(&empty, &head, &[]), Ok(()));
    assert_eq!(merkle::verify_extension(&empty, &empty, &[]), Ok(()));
    assert_fails!(
        merkle::verify_extension(&empty, &head, &[head.root]),
        Error::Inconsistent(ConsistencyError::WrongProofLength { .. })
    );
    assert_fails!(
        merkle::verify_extension(&empty, &Head { size: 0, ..head }, &[]),
        Error::Inconsistent(ConsistencyError::InvalidEmptyRoot(_))
    );
    assert_fails!(
        merkle::verify_extension(&head, &empty, &[]),
        Error::Inconsistent(ConsistencyError::InvalidSizes { .. })
    );
}

proptest! {
    #![proptest_config(build_proptest_config(64))]

    #[test]
    fn proofs_in_larger_trees_match_the_rfc(tree_size in 41..3000u64, position: Index) {
        let leaves = build_leaves(tree_size);
        let index = position.index(leaves.len()) as u64;
        check_inclusion_proof(&leaves, index);
        check_consistency_proof(&leaves, index + 1);
    }

    #[test]
    fn fabricated_proofs_fail_at_any_size_without_overflow(
        sizes in prop::array::uniform2(prop_oneof![any::<u64>(), u64::MAX - 2.., 0..3u64]),
    ) {
        let old = Head { size: sizes[0], root: Hash::digest("old") };
        let new = Head { size: sizes[1], root: Hash::digest("new") };
        for proof in (0..=66).map(build_leaves) {
            prop_assert!(merkle::verify_inclusion(old.root, old.size, &new, &proof).is_err());
            prop_assert!(merkle::verify_consistency(&old, &new, &proof).is_err());
        }
    }

    #[test]
    fn superroot_depends_only_on_the_set_of_heads(shuffled in Just(vec![0, 1, 2, 3, 4, 4]).prop_shuffle()) {
        let build_checkpoint = |number: &u64| Checkpoint {
            origin: format!("feed-{}", number / 2),
            head: compute_head(&build_leaves(number + 1)),
        };
        let hash_checkpoints = |numbers: &[u64]| compute_superroot(numbers.iter().map(build_checkpoint).collect());
        prop_assert_eq!(hash_checkpoints(&shuffled), hash_checkpoints(&[0, 1, 2, 3, 4]));
        prop_assert_ne!(hash_checkpoints(&shuffled), hash_checkpoints(&[0, 1, 2, 3, 5]));
    }
}
