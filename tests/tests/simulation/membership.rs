//! U3 and T2: which keys may store and read entries, their quotas, and what a pinned policy continues to verify.

use counterfoil_gossip::Message;
use counterfoil_log::{ErrorKind, Replica, StoreLimits};
use counterfoil_tests::sim::Simulation;
use counterfoil_verify::{Hash, Head, record::Role};

use crate::support::{MINUTE, SECOND, append_offline, export_own_chunks, get_own_feed, isolate_machine};

/// What a peer was able to do on machine 0.
#[derive(Debug, PartialEq)]
struct PeerAccess {
    can_store: bool,
    can_read: bool,
}

const NO_ACCESS: PeerAccess = PeerAccess { can_store: false, can_read: false };
const FULL_ACCESS: PeerAccess = PeerAccess { can_store: true, can_read: true };

fn build_hello(replica: &Replica) -> Message {
    Message::Hello { credentials: replica.get_credentials(), boot_id: Hash::default() }
}

/// Connects `peer` to machine 0, pushes `peer`'s feed, and sends every kind of read request for machine 0's feed.
fn probe_access(sim: &mut Simulation, peer: &Replica) -> PeerAccess {
    append_offline(sim, peer, 1);
    let initial_superroot = sim.store(0).compute_superroot();
    let requested_feed = get_own_feed(sim, 0);
    let mut messages = vec![build_hello(peer)];
    for chunk in export_own_chunks(peer, 0) {
        messages.push(Message::Entries {
            tip: chunk.signed_head.head,
            chunk: Box::new(chunk),
            cosigned_checkpoints: Vec::new(),
            is_repair: false,
        });
    }
    messages.push(Message::Summary { feeds: Vec::new(), is_reply_requested: true });
    messages.extend([false, true].map(|is_repair| Message::FetchRequest {
        origin: requested_feed.origin().to_string(),
        target_head: requested_feed.head(),
        known_heads: vec![Head::empty()],
        is_repair,
    }));
    let responses = sim.exchange_messages(0, &peer.public_key(), &messages);
    PeerAccess {
        can_store: sim.store(0).compute_superroot() != initial_superroot,
        can_read: responses
            .iter()
            .any(|response| !matches!(response, Message::Hello { .. } | Message::Rejected { .. })),
    }
}

#[test]
fn a_non_member_can_store_and_read_nothing() {
    let mut sim = Simulation::new(1, 3);
    let member = sim.open_replica_copy(1);
    let non_member = Simulation::new(2, 1).open_replica_copy(0);
    assert_eq!(probe_access(&mut sim, &non_member), NO_ACCESS);
    assert_eq!(probe_access(&mut sim, &member), FULL_ACCESS);

    // A member's credentials are not valid for another key.
    let responses = sim.exchange_messages(0, &non_member.public_key(), &[build_hello(&member)]);
    assert!(matches!(responses[..], [Message::Hello { .. }, Message::Rejected { .. }]), "{responses:?}");

    // A member cannot relay a non-member's feed.
    let relayed_chunk = export_own_chunks(&non_member, 0).remove(0);
    let error = sim.store(0).import_chunk(&relayed_chunk, &member.public_key()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
}

#[test]
fn a_retired_key_can_store_and_read_nothing() {
    let mut sim = Simulation::new(1, 3);
    let stale_copy = sim.open_replica_copy(2);
    assert!(sim.retire_replica(2, 0));
    assert_eq!(probe_access(&mut sim, &stale_copy), NO_ACCESS);

    // A link that was open before the retirement delivers no new entries either.
    sim.run_until_quiescent();
    let later_id = sim.append_receipts(1, 1)[0];
    sim.assert_invariants();
    assert!(!sim.has_receipt(2, &later_id));
}

#[test]
fn entries_past_the_kept_heads_of_a_retired_key_are_not_cosigned() {
    let mut sim = Simulation::new(1, 3);
    let kept_id = sim.append_receipts(2, 1)[0];
    sim.run_until_quiescent();
    let stale_copy = sim.open_replica_copy(2);
    let retired_feed = get_own_feed(&sim, 2);
    assert!(sim.retire_replica(2, 0));
    sim.run_until_quiescent();

    // A member relays an entry that the key signed after its retirement, so the replicas store it.
    let late_id = append_offline(&mut sim, &stale_copy, 1)[0];
    for chunk in export_own_chunks(&stale_copy, retired_feed.size()) {
        sim.store(0).import_chunk(&chunk, &sim.replica(1).public_key()).unwrap();
    }
    sim.run_for(2 * MINUTE);
    for index in [0, 1] {
        assert!(sim.has_receipt(index, &late_id));
        assert!(sim.get_proof(index, &late_id).is_none());
        assert_eq!(sim.get_cosigned_heads(index, retired_feed.origin()).last(), Some(&retired_feed.head()));
        sim.pinned_policy.verify(&sim.get_proof(index, &kept_id).unwrap()).unwrap();
    }
}

#[test]
fn a_member_has_a_quota_of_space() {
    const QUOTA_BYTES: u64 = 100_000;
    let limits = StoreLimits { member_quota_bytes: QUOTA_BYTES, ..StoreLimits::default() };
    let mut sim = Simulation::with_limits(1, 3, limits);
    let oversized_feed = get_own_feed(&sim, 2);
    while oversized_feed.get_stored_bytes().unwrap() < 4 * QUOTA_BYTES {
        sim.append_receipts(2, 50);
        sim.run_for(SECOND / 10);
    }
    let other_member_id = sim.append_receipts(1, 1)[0];
    sim.run_for(2 * MINUTE);

    let stored_bytes = sim.store(0).list_branches(oversized_feed.origin())[0].get_stored_bytes().unwrap();
    assert!((QUOTA_BYTES..QUOTA_BYTES + QUOTA_BYTES / 5).contains(&stored_bytes), "stored {stored_bytes} bytes");
    let alarms = sim.machines[0].get_status().alarms;
    let names_quota = |alarm: &String| alarm.contains("--member-quota") && alarm.contains(&QUOTA_BYTES.to_string());
    assert!(alarms.iter().any(names_quota), "{alarms:?}");
    assert!(sim.get_proof(0, &other_member_id).is_some());
}

#[test]
fn a_member_has_a_quota_of_branches() {
    let mut sim = Simulation::new(1, 3);
    let feed = get_own_feed(&sim, 2);
    let writer_key = sim.replica(2).public_key();
    let relay_key = sim.replica(1).public_key();
    for (sender_key, max_branches) in [(writer_key, 4), (relay_key, 32)] {
        let mut last_result = None;
        for _ in 0..max_branches + 2 {
            let writer_copy = sim.open_replica_copy(2);
            append_offline(&mut sim, &writer_copy, 1);
            let chunk = export_own_chunks(&writer_copy, feed.size()).remove(0);
            last_result = Some(sim.store(0).import_chunk(&chunk, &sender_key));
        }
        let error = last_result.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        assert_eq!(sim.store(0).list_branches(feed.origin()).len(), max_branches);
    }
}

#[test]
fn a_pinned_policy_verifies_a_fourth_replica_a_rotated_key_and_a_fresh_feed() {
    let mut sim = Simulation::new(1, 3);
    let early_id = sim.append_receipts(1, 1)[0];
    sim.run_until_quiescent();
    let early_proof = sim.get_proof(0, &early_id).unwrap();
    let backup = sim.create_backup(2);

    let fourth_index = sim.add_replica(1, Role::Witness).unwrap();
    assert!(sim.rotate_key(1, 1));
    sim.append_receipts(2, 1);
    sim.run_until_quiescent();
    sim.restore_backup(2, &backup);
    sim.run_until_quiescent();
    let mut ids = Vec::new();
    for index in [fourth_index, 1, 2] {
        ids.push(sim.append_receipts(index, 1)[0]);
    }
    sim.assert_invariants();

    for id in ids {
        let proof = sim.get_proof(0, &id).unwrap();
        let origin = proof.checkpoint.origin();
        assert!(sim.pinned_policy.logs().iter().all(|log| log.name() != origin), "the pinned policy lists {origin}");
        assert_eq!(sim.pinned_policy.verify(&proof).unwrap().id(), Some(id));
    }
    sim.pinned_policy.verify(&early_proof).unwrap();
    assert_eq!(sim.store(0).list_forked_origins(), [], "a restored replica that can reach its peers must not fork");
}

#[test]
fn receipts_written_before_a_rotation_reaches_the_writer_are_provable() {
    let mut sim = Simulation::new(1, 3);
    let old_feed = get_own_feed(&sim, 2);
    isolate_machine(&mut sim, 2);
    assert!(sim.rotate_key(2, 0));
    let late_id = sim.append_receipts(2, 3)[0];
    sim.network.clear_faults();
    sim.assert_invariants();
    assert_ne!(sim.get_proof(0, &late_id).unwrap().checkpoint.origin(), &**old_feed.origin());
}
