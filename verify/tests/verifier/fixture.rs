//! In-memory clusters and feeds, with keys derived from their names.

use counterfoil_verify::{
    Hash, Head, Policy, Proof, SignedCheckpoint, SigningKey,
    leaf::{self, LeafHeader, Salt, Time},
    merkle,
    proof::ProofExtra,
    record::{Change, OwnerCommand, Record, ReplicaKeys, Retirement, Role, derive_feed_origin},
    roster::Roster,
};

/// The timestamp of every cosignature and leaf.
pub const NOW_SECONDS: u64 = 1_800_000_000;
/// The number of entries in the feed of [`build_proof`].
const FEED_SIZE: u64 = 7;
/// The index of the entry that [`Cluster::build_proof`] proves.
pub const PROVED_INDEX: u64 = 2;

pub fn derive_key(name: &str) -> SigningKey {
    derive_key_from_secret(name, name)
}

pub fn derive_key_from_secret(name: &str, secret: &str) -> SigningKey {
    SigningKey::from_seed(name, &Hash::digest(secret).0).unwrap()
}

pub fn sign_record(record: Record, signers: &[&SigningKey]) -> Record {
    signers.iter().fold(record, |record, key| record.signed_with(key))
}

pub fn compute_head(leaves: &[Hash]) -> Head {
    Head { size: leaves.len() as u64, root: merkle::compute_root(leaves) }
}

/// Returns the leaf hashes of a tree whose entries are their own indexes, as big-endian bytes.
pub fn build_leaves(leaf_count: u64) -> Vec<Hash> {
    (0..leaf_count).map(|index| merkle::hash_leaf(&index.to_be_bytes())).collect()
}

pub fn sign_checkpoint(log_key: &SigningKey, head: Head, witnesses: &[&SigningKey]) -> SignedCheckpoint {
    let origin = log_key.verifier().name();
    let text = head.to_checkpoint_text(origin);
    let mut signatures = vec![log_key.sign(&text)];
    signatures.extend(witnesses.iter().map(|witness| witness.cosign(&text, NOW_SECONDS)));
    SignedCheckpoint::new(origin, head, signatures)
}

/// The private keys of one replica.
#[derive(Clone)]
pub struct Replica {
    pub key: SigningKey,
    pub witness_key: SigningKey,
    pub feed_key: SigningKey,
}

impl Replica {
    pub fn new(name: &str) -> Self {
        Self::with_secret(name, name)
    }

    pub fn with_secret(name: &str, secret: &str) -> Self {
        let key = derive_key_from_secret(name, secret);
        let witness_key = derive_key_from_secret(&format!("counterfoil/{name}/witness"), &format!("{secret} witness"));
        let feed_key = derive_feed_key(&key, &format!("{secret} feed"));
        Self { key, witness_key, feed_key }
    }

    /// Returns the same replica with another feed key.
    pub fn with_feed(&self, secret: &str) -> Self {
        Self { feed_key: derive_feed_key(&self.key, secret), ..self.clone() }
    }

    pub fn origin(&self) -> &str {
        self.feed_key.verifier().name()
    }

    pub fn public_keys(&self) -> ReplicaKeys {
        ReplicaKeys { replica: self.key.verifier().clone(), witness: self.witness_key.cosignature_verifier() }
    }

    pub fn build_admission(&self, role: Role) -> OwnerCommand {
        OwnerCommand::Admit { keys: self.public_keys(), role, replaces: None }
    }

    pub fn build_retirement(&self) -> Retirement {
        Retirement { key: self.key.verifier().clone(), heads: vec![] }
    }

    pub fn sign_feed_opening(&self) -> Record {
        let change = Change::OpenFeed {
            replica: self.key.verifier().clone(),
            feed: self.feed_key.verifier().clone(),
            nonce: Hash::default(),
        };
        sign_record(Record::new(Time(1), change), &[&self.key, &self.feed_key])
    }
}

fn derive_feed_key(replica_key: &SigningKey, secret: &str) -> SigningKey {
    let unnamed_key = derive_key_from_secret("feed", secret);
    let origin = derive_feed_origin(replica_key.verifier(), unnamed_key.verifier().public_bytes());
    derive_key_from_secret(&origin, secret)
}

/// The records of one cluster, valid or not, in order of creation.
#[derive(Clone)]
pub struct Cluster {
    pub first_owner: SigningKey,
    pub first_record: Record,
    pub records: Vec<Record>,
}

impl Cluster {
    /// Creates a cluster with one owner, and with `witnesses` that each have an open feed.
    pub fn new(owner_name: &str, witnesses: &[&Replica]) -> Self {
        let first_owner = derive_key(owner_name);
        let change = build_owner_change(&[], &[&first_owner], None, &[]);
        let first_record = Record::new(Time(0), change).signed_with(&first_owner);
        let mut cluster = Self { first_owner, records: vec![first_record.clone()], first_record };
        for witness in witnesses {
            cluster.admit_replica(witness, Role::Witness);
        }
        cluster
    }

    pub fn add_record(&mut self, change: Change, signers: &[&SigningKey]) -> Record {
        let record = sign_record(Record::new(Time(self.records.len() as u64), change), signers);
        self.records.push(record.clone());
        record
    }

    pub fn add_command(&mut self, owner_record: &Record, command: OwnerCommand, signers: &[&SigningKey]) -> Record {
        self.add_record(Change::Command { owner_record: owner_record.id(), command }, signers)
    }

    /// Adds a command that cites the first record and that the first owner signs.
    pub fn add_first_owner_command(&mut self, command: OwnerCommand) -> Record {
        self.add_command(&self.first_record.clone(), command, &[&self.first_owner.clone()])
    }

    /// Adds an owner record by which the first owner transfers the cluster to `owners`, retaining every command.
    pub fn transfer_ownership(&mut self, owners: &[&SigningKey], recovery: Option<&SigningKey>) -> Record {
        let change = build_owner_change(&[&self.first_record], owners, recovery, &self.get_effective_command_ids());
        self.add_record(change, &[&self.first_owner.clone()])
    }

    pub fn admit_replica(&mut self, replica: &Replica, role: Role) {
        self.add_first_owner_command(replica.build_admission(role));
        self.records.push(replica.sign_feed_opening());
    }

    /// Invites a witness, and returns the invite's record and private key.
    pub fn add_invite(&mut self, name: &str, issuer: &Replica, expires: Time) -> (Record, SigningKey) {
        let invite_key = derive_key_from_secret(name, "invite");
        let command = OwnerCommand::Invite {
            key: invite_key.verifier().clone(),
            role: Role::Witness,
            issuer: issuer.key.verifier().clone(),
            expires,
        };
        let invite = self.add_first_owner_command(command);
        (invite, invite_key)
    }

    pub fn add_join(&mut self, invite: &Record, replica: &Replica, signers: &[&SigningKey]) {
        self.add_record(Change::Join { invite: invite.id(), keys: replica.public_keys() }, signers);
        self.records.push(replica.sign_feed_opening());
    }

    pub fn get_effective_command_ids(&self) -> Vec<Hash> {
        self.build_roster().effective_commands().map(|(record, _)| record.id()).collect()
    }

    pub fn build_roster(&self) -> Roster {
        let mut roster = Roster::new(self.first_record.id());
        roster.extend(self.records.iter().cloned());
        roster
    }

    /// Returns the current policy, parsed from its text as a user's policy is.
    pub fn build_policy(&self) -> Policy {
        self.build_roster().policy().to_string().parse().unwrap()
    }

    /// Returns a proof of entry [`PROVED_INDEX`] in the feed of `writer`.
    pub fn build_proof(&self, writer: &Replica, cosigners: &[&Replica]) -> Proof {
        let witnesses: Vec<_> = cosigners.iter().map(|replica| &replica.witness_key).collect();
        let records = self.build_roster().get_trust_chain(writer.origin());
        build_proof(&writer.feed_key, records, leaf::RECEIPT_KIND, &witnesses)
    }
}

pub fn build_owner_change(
    previous: &[&Record],
    owners: &[&SigningKey],
    recovery: Option<&SigningKey>,
    retained_commands: &[Hash],
) -> Change {
    Change::Owners {
        previous: previous.iter().map(|record| record.id()).collect(),
        owners: owners.iter().map(|key| key.verifier().clone()).collect(),
        recovery: recovery.map(|key| key.verifier().clone()),
        retained_commands: retained_commands.into(),
    }
}

pub fn build_body(index: u64) -> Vec<u8> {
    format!(r#"{{"order":{index}, "action":"refund"}}"#).into_bytes()
}

/// Returns the proof of entry [`PROVED_INDEX`] in a feed whose entries have `kind` and the bodies of [`build_body`].
pub fn build_proof(feed_key: &SigningKey, records: Vec<Record>, kind: &str, witnesses: &[&SigningKey]) -> Proof {
    let header = LeafHeader { kind, time: Time::from_seconds(NOW_SECONDS), writer: "ci" }.encode();
    let build_salt = |index: u64| -> Salt { [0xa0 + index as u8; 16] };
    let build_leaf =
        |index| leaf::encode_leaf(header.as_bytes(), &leaf::compute_commitment(&build_salt(index), &build_body(index)));
    let leaf_hashes: Vec<_> = (0..FEED_SIZE).map(|index| merkle::hash_leaf(&build_leaf(index))).collect();
    let leaf = build_leaf(PROVED_INDEX);
    let body = build_body(PROVED_INDEX);
    Proof {
        extra: Some(ProofExtra { leaf: &leaf, salt: build_salt(PROVED_INDEX), records, body: Some(&body) }.encode()),
        index: PROVED_INDEX,
        path: merkle::prove_inclusion(&mut leaf_hashes.as_slice(), PROVED_INDEX, FEED_SIZE).unwrap(),
        checkpoint: sign_checkpoint(feed_key, compute_head(&leaf_hashes), witnesses),
    }
}

/// Returns `proof` with `edit` applied to its extra data.
pub fn edit_extra<'a>(proof: &'a Proof, edit: impl FnOnce(&mut ProofExtra<'a>)) -> Proof {
    let mut extra = ProofExtra::from_proof(proof).unwrap();
    edit(&mut extra);
    Proof { extra: Some(extra.encode()), ..proof.clone() }
}
