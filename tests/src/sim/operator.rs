//! Client and owner operations on a simulated cluster.

use std::{sync::Arc, time::Duration};

use counterfoil_gossip::{Event, Message};
use counterfoil_log::{Invitation, OWNER_KEY_FILE, Submission, ValidatedReceipt};
use counterfoil_verify::{
    Hash, Proof, SigningKey, leaf,
    leaf::Time,
    record::{Change, OwnerCommand, Record, Role},
    roster::MAX_WITNESSES,
};
use rand::RngExt;

use super::{Machine, Simulation, history::AcknowledgedReceipt, machine::format_machine_url};

const INVITE_TTL_MILLIS: u64 = 86_400_000;
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Builds one client's submission of the JSON receipts `bodies`. Panics if one is invalid.
pub fn build_submission(bodies: impl IntoIterator<Item = String>) -> Submission {
    let receipts = bodies
        .into_iter()
        .map(|body| ValidatedReceipt::new(leaf::RECEIPT_KIND, body.into()).expect("the receipt should be valid"))
        .collect();
    Submission { writer: "client".into(), kind: leaf::RECEIPT_KIND, receipts }
}

impl Simulation {
    /// Creates the cluster on machine 0, adds replicas until there are `replica_count`, and pins the policy.
    pub(super) fn bootstrap_cluster(&mut self, replica_count: usize) {
        self.machines.push(Machine::default());
        self.start_machine(0);
        self.run_until("machine 0 to accept writes", STARTUP_TIMEOUT, |sim| sim.machines[0].is_accepting_writes());
        let key_file = self.replica(0).directory().read(OWNER_KEY_FILE);
        let key_bytes = key_file.ok().flatten().expect("machine 0 should have the owner key file");
        self.owner_key = SigningKey::from_secret_text(&String::from_utf8_lossy(&key_bytes)).ok();
        for index in 1..replica_count {
            let role = if index < MAX_WITNESSES { Role::Witness } else { Role::Writer };
            self.add_replica(0, role).expect("machine 0 should accept the join");
        }
        self.run_until_quiescent();
        self.pinned_policy = self.store(0).metadata().roster.policy().clone();
    }

    /// Signs `command` with the owner key and logs it on machine `index`. Returns the record if it was committed.
    fn submit_owner_command(&mut self, index: usize, command: OwnerCommand) -> Option<Record> {
        if !self.machines[index].is_accepting_writes() {
            return None;
        }
        let replica = self.replica(index).clone();
        let owner_record = replica.store().metadata().roster.get_owner_record().ok()?.id();
        let change = Change::Command { owner_record, command };
        let record = Record::new(replica.now(), change).signed_with(self.owner_key.as_ref()?);
        replica.commit_record("owner", &record).ok()?;
        self.dispatch_event(index, Event::Appended);
        Some(record)
    }

    /// Invites a replica through machine `issuer_index` and starts it on a new machine. Returns that machine's index,
    /// or `None` if the issuer is unavailable.
    pub fn add_replica(&mut self, issuer_index: usize, role: Role) -> Option<usize> {
        if !self.machines[issuer_index].is_running() {
            return None;
        }
        let issuer = self.replica(issuer_index).clone();
        let index = self.machines.len();
        let invite_key = SigningKey::from_seed(&format!("replica-{}", index + 1), &self.rng.random())
            .expect("the key name should be valid");
        let command = OwnerCommand::Invite {
            key: invite_key.verifier().clone(),
            role,
            issuer: issuer.public_key(),
            expires: Time(issuer.now().0 + INVITE_TTL_MILLIS),
        };
        let cluster_id = issuer.store().metadata().roster.cluster_id();
        let invite_record = self.submit_owner_command(issuer_index, command)?;
        let invitation = Invitation::new(cluster_id, format_machine_url(issuer_index), invite_record, &invite_key);

        let machine = Machine::default();
        let directory = machine.disk.replica_directory();
        let options = self.build_replica_options(Arc::default());
        let (replica_key, request) =
            invitation.create_join_request(&directory, &options).expect("the invitation should be valid");
        let responses = self.exchange_messages(issuer_index, replica_key.verifier(), &[Message::Join(request)]);
        // The first response is the issuer's `Hello`.
        let Some(Message::JoinAccepted(records)) = responses.into_iter().nth(1) else { return None };
        invitation.complete_join(&directory, replica_key.verifier(), records).expect("the records should be valid");
        self.machines.push(machine);
        self.start_machine(index);
        Some(index)
    }

    /// Rotates the key of machine `index`, with the command logged on machine `writer_index`. Returns whether the
    /// command was committed.
    pub fn rotate_key(&mut self, index: usize, writer_index: usize) -> bool {
        if !self.machines[index].is_accepting_writes() {
            return false;
        }
        let Ok(command) = self.replica(index).prepare_rotation(false) else { return false };
        self.submit_owner_command(writer_index, command).is_some()
    }

    /// Retires the running machine `index`. The command is logged on machine `writer_index`, and keeps the heads that
    /// it stores. Returns whether the command was committed.
    pub fn retire_replica(&mut self, index: usize, writer_index: usize) -> bool {
        if !self.machines[index].is_running() || !self.machines[writer_index].is_accepting_writes() {
            return false;
        }
        let retirement = self.replica(writer_index).build_retirement(&self.replica(index).public_key());
        // A command whose commit fails may still have reached the disk, so the machine is excluded in either case.
        self.machines[index].is_excluded = true;
        let is_kept = |receipt: &&AcknowledgedReceipt| {
            retirement.heads.iter().any(|kept| kept.origin() == &*receipt.origin && receipt.index < kept.head().size)
        };
        let kept_receipts: Vec<_> =
            self.machines[index].expected_state.receipts.iter().filter(is_kept).cloned().collect();
        self.machines[writer_index].expected_state.receipts.extend(kept_receipts);
        self.submit_owner_command(writer_index, OwnerCommand::Retire(retirement)).is_some()
    }

    /// Generates `count` unique receipts of about 400 bytes, with a realistic compression ratio.
    pub fn generate_receipts(&mut self, count: usize) -> Submission {
        let note = "approved under the standing rule for refunds; ".repeat(4);
        let bodies = (0..count).map(|_| {
            let [request, result] = self.rng.random::<[[u8; 32]; 2]>().map(Hash);
            let order: u32 = self.rng.random();
            format!(
                r#"{{"action":"refund","order":{order},"request":"{request}","result":"{result}","note":"{note}"}}"#
            )
        });
        let submission = build_submission(bodies);
        self.history.submitted_ids.extend(submission.receipts.iter().map(ValidatedReceipt::id));
        submission
    }

    /// Sends machine `index` one batch of `count` new receipts, and returns the ids that it acknowledged.
    pub fn append_receipts(&mut self, index: usize, count: usize) -> Vec<Hash> {
        if !self.machines[index].is_accepting_writes() {
            return Vec::new();
        }
        let submissions = [self.generate_receipts(count)];
        let placements = match self.replica(index).append_submissions(&submissions).remove(0) {
            // A process that crashed during the append cannot send an acknowledgement.
            Ok(placements) if self.machines[index].is_running() => placements,
            _ => Vec::new(),
        };
        let mut ids = Vec::new();
        for (receipt, placement) in submissions[0].receipts.iter().zip(placements) {
            let id = receipt.id();
            let acknowledged = AcknowledgedReceipt { id, origin: placement.origin, index: placement.index };
            self.machines[index].expected_state.receipts.push(acknowledged);
            ids.push(id);
        }
        self.dispatch_event(index, Event::Appended);
        ids
    }

    /// Returns whether machine `index` stores the receipt `id`.
    pub fn has_receipt(&self, index: usize, id: &Hash) -> bool {
        self.store(index).find_placements(id).is_ok_and(|placements| !placements.is_empty())
    }

    /// Returns the proof of receipt `id` from machine `index`, if it has one with a quorum.
    pub fn get_proof(&self, index: usize, id: &Hash) -> Option<Proof> {
        let store = self.store(index);
        let placements = store.find_placements(id).ok()?;
        let result = store.build_proof(&placements, true).ok()??;
        result.has_quorum.then_some(result.proof)
    }
}
