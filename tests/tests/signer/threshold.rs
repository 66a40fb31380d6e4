//! Minting with a FROST threshold key.

use std::{collections::BTreeSet, fs};

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess, wait_for_convergence},
    shard::{ShardFixture, get_shard_status},
    wait_until,
};
use counterfoil_verify::shard::Capability;
use serde_json::json;

use crate::support::{
    assert_minter_unavailable, assert_mints_and_redeems, has_alarm, list_key_files, remove_key_files,
};

const MINTS_PER_ROUND: usize = 5;

fn start_shard(holder_count: usize) -> ShardFixture {
    ShardFixture::from_cluster(Cluster::start(holder_count, &[]), &["--custody", "frost"])
}

fn read_shares(replica: &ReplicaProcess) -> Vec<Vec<u8>> {
    list_key_files(replica).iter().map(|path| fs::read(path).unwrap()).collect()
}

/// Returns R of the Ed25519 signature on the checkpoint of `capability`. Reused nonces would repeat it.
fn get_group_commitment(capability: &Capability) -> Vec<u8> {
    capability.proof().checkpoint.note().signatures[0].bytes[..32].into()
}

#[test]
fn two_of_three_holders_mint_with_an_ordinary_signature_and_one_alone_cannot() {
    let mut shard = start_shard(3);
    let requester = shard.create_requester(0);
    assert_eq!(
        get_shard_status(&shard.cluster[2], "main")["thresholds"],
        json!({"m_code": 2, "n_code": 3, "m_pol": 2, "n_pol": 2})
    );
    let shares: BTreeSet<_> = shard.cluster.replicas.iter().flat_map(read_shares).collect();
    assert_eq!(shares.len(), 3, "each holder must have a distinct share");
    assert!(!shares.iter().any(|share| share.starts_with(b"PRIVATE+KEY+")), "no holder may have a whole key");

    for stopped_index in [1, 2] {
        shard.cluster.replicas[stopped_index].kill();
        let capability = requester.mint("with one holder down");
        shard.read_policy().verify(capability.proof()).unwrap();
        assert_eq!(requester.redeem(&capability, "first"), "redeemed");
        shard.cluster.replicas[stopped_index].restart();
        shard.wait_until_all_voting();
    }
    shard.run_ceremony(1, "A new key.", &[]);
    assert_eq!(read_shares(&shard.cluster[2]).len(), 2);
    assert_mints_and_redeems(&requester);

    // The other holders lose their shares but keep their votes, so only the key's threshold is unmet.
    wait_for_convergence(&shard.cluster.replicas);
    for replica in &mut shard.cluster.replicas[1..] {
        replica.kill();
        remove_key_files(replica);
        replica.restart();
    }
    shard.wait_until_all_voting();
    wait_for_convergence(&shard.cluster.replicas);
    let count_mints = || shard.cluster[0].run_cli(["query", "--kind", "mint", "--count"]).expect_success();
    let previous_mint_count = count_mints();
    wait_until("an alarm that names the missing file", || {
        assert_minter_unavailable(&requester);
        has_alarm(&shard.cluster[0], "file signer-")
    });
    assert_eq!(count_mints(), previous_mint_count);
}

#[test]
fn a_restored_holder_never_uses_a_nonce_again() {
    let mut shard = start_shard(2);
    let requester = shard.create_requester(0);
    let snapshot_directories = [0, 1].map(|index| shard.cluster.path(&format!("snapshot-{index}")));
    for (replica, directory) in shard.cluster.replicas.iter_mut().zip(&snapshot_directories) {
        replica.snapshot_data_directory(directory);
    }
    let original_shares = read_shares(&shard.cluster[1]);
    let mut commitments = BTreeSet::new();
    let mut mint_round = |shard: &ShardFixture| {
        for _ in 0..MINTS_PER_ROUND {
            let is_new = commitments.insert(get_group_commitment(&requester.mint("the same request")));
            assert!(is_new, "two signatures have the same commitment");
        }
        assert_eq!(read_shares(&shard.cluster[1]), original_shares, "signing must not change the key files");
    };

    mint_round(&shard);
    for restored_index in [1, 0] {
        shard.cluster.replicas[restored_index].restore_from(&snapshot_directories[restored_index]);
        mint_round(&shard);
    }
}
