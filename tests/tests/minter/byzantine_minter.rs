//! A real group member runs in this process. The test acts as its minter, with that minter's keys.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use counterfoil_api::ShardState;
use counterfoil_log::{
    Chunk, Feed, Replica, ReplicaOptions, SignedHead,
    block::{self, Content},
    disk::Dir,
};
use counterfoil_mint::{
    LinkId, ShardService, ShardServiceConfig,
    peer::wire::{KeyRequest, MemberRequest, PeerEnvelope, PeerRequest, PeerResponse, WireError, encode_postcard},
};
use counterfoil_shard::{
    ShardErrorKind,
    entry::{Entry, Event},
    group::{Incarnation, Promises, Vote},
};
use counterfoil_tests::{
    process::{Cluster, wait_for_convergence},
    shard::{RUNTIME, ShardFixture, read_key},
    wait_until,
};
use counterfoil_verify::{
    Hash, Head, SigningKey,
    leaf::{LeafHasher, LeafHeader},
    merkle::Frontier,
    shard::{Capability, Redemption},
    text::encode_base64,
};
use frost_ed25519::{Identifier, SigningPackage, round1::SigningCommitments};

use crate::support::redeem_capability;

const GROUP_SIZE: usize = 2;
const MINTER_LINK: LinkId = 1;
/// Only one request is in flight at a time, so all have the same id.
const REQUEST_ID: u64 = 7;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(90);

/// Encoded entries, and the head of the feed once they are appended.
struct Batch {
    frames: Bytes,
    head: Head,
}

/// The minter's end of a link to the other member of its group.
struct ByzantineMinter {
    /// The fixture's processes have stopped. Their data directories remain.
    shard: ShardFixture,
    member_service: Arc<ShardService>,
    member_replica: Arc<Replica>,
    member_messages: mpsc::Receiver<Bytes>,
    /// The holder of both capabilities.
    holder_key: SigningKey,
    spent: Capability,
    unspent: Capability,
}

impl ByzantineMinter {
    /// Creates a shard with `shard_flags`, stops its processes, and reopens replica-2 in this process.
    fn start(shard_flags: &[&str]) -> Self {
        let mut shard = ShardFixture::from_cluster(Cluster::start(GROUP_SIZE, &[]), shard_flags);
        let requester = shard.create_requester(0);
        let spent = requester.mint("spent");
        let unspent = requester.mint("unspent");
        assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));
        wait_for_convergence(&shard.cluster.replicas);
        for replica in &mut shard.cluster.replicas {
            replica.stop();
        }

        let options = ReplicaOptions::new(counterfoil_api::now);
        let member_replica = Arc::new(Replica::open(Dir::local(&shard.cluster[1].data_directory), options).unwrap());
        let _runtime_guard = RUNTIME.enter();
        let member_service = ShardService::new(member_replica.clone(), ShardServiceConfig::default(), || {}).unwrap();
        let minter_key = read_key(&shard.cluster[0].data_directory.join("replica.key"));
        let (sender, member_messages) = mpsc::channel();
        let send_message = move |message| sender.send(message).is_ok();
        member_service.add_link(MINTER_LINK, minter_key.verifier().public_bytes().into(), send_message);
        member_service.start();

        let holder_key = requester.key;
        let minter = Self { shard, member_service, member_replica, member_messages, holder_key, spent, unspent };
        wait_until("the member to catch up", || {
            let response = minter.call_peer(PeerRequest::GetInfo { epoch: Some(minter.spent.grant().record) });
            matches!(response, Ok(PeerResponse::Info(info)) if info.can_vote)
        });
        minter
    }

    /// Sends `request` and returns its response. Meanwhile it responds to the member's catch-up requests.
    fn call_peer(&self, request: PeerRequest) -> Result<PeerResponse, WireError> {
        self.send_envelope(&PeerEnvelope::Request(REQUEST_ID, request));
        loop {
            let message = self.member_messages.recv_timeout(RESPONSE_TIMEOUT).unwrap();
            match postcard::from_bytes(&message).unwrap() {
                PeerEnvelope::Response(_, response) => return response,
                PeerEnvelope::Request(id, PeerRequest::Member(_, MemberRequest::CatchUp(incarnation))) => {
                    let incarnations = vec![Incarnation::default(), incarnation];
                    let promises = Promises { incarnations, ..Promises::new(GROUP_SIZE) };
                    self.send_envelope(&PeerEnvelope::Response(id, Ok(PeerResponse::Promises(promises))));
                }
                _ => {}
            }
        }
    }

    fn send_envelope(&self, envelope: &PeerEnvelope) {
        let _runtime_guard = RUNTIME.enter();
        self.member_service.handle_peer_message(MINTER_LINK, &encode_postcard(envelope));
    }

    fn call_member(&self, request: MemberRequest) -> Result<PeerResponse, WireError> {
        self.call_peer(PeerRequest::Member(self.spent.grant().record, request))
    }

    /// Returns the member's copy of the shard's feed.
    fn get_feed(&self) -> Arc<Feed> {
        self.member_replica.store().list_branches(self.spent.proof().checkpoint.origin()).remove(0)
    }

    /// Reads the feed's private key from the minter's data directory.
    fn read_feed_key(&self) -> SigningKey {
        let feed = self.get_feed();
        let file_name = format!("signer-{:.32}.key", Hash::digest(encode_base64(feed.key().public_bytes())));
        let stored_key = read_key(&self.shard.cluster[0].data_directory.join(file_name));
        SigningKey::from_seed(feed.origin(), stored_key.seed()).unwrap()
    }

    /// Builds the feed's next batch, whose one entry is a redemption of `capability` signed with `key`.
    fn build_batch(&self, capability: &Capability, key: &SigningKey) -> Batch {
        let feed = self.get_feed();
        let grant = capability.grant();
        let redemption = Redemption::new(key, grant.clone(), grant.request, "by-the-minter");
        let last_stored = self.member_replica.store().read_entry(&feed, feed.size() - 1).unwrap();
        let last_entry: Entry = serde_json::from_slice(last_stored.body()).unwrap();
        let subject = Some(Hash::digest(redemption.to_signed_text()));
        let event = Event::Redeem(redemption);
        let body = Entry { subject, batch: feed.size(), event, trace: None, grant: None, ..last_entry }.to_json();
        let header = LeafHeader { kind: "redemption", time: self.member_replica.now(), writer: "counterfoil" }.encode();
        let content = Content::Present { salt: [0; 16], body: &body };
        let new_entry = block::Entry { header: header.as_bytes(), content };

        let mut frames = Vec::new();
        block::encode_blocks(&mut frames, feed.size(), &[new_entry], |_, _, _| {});
        let stored_blocks: Vec<_> = feed.read_blocks(0..feed.size()).map(Result::unwrap).collect();
        let mut frontier = Frontier::default();
        for entry in block::collect_entries(&stored_blocks).iter().chain([&new_entry]) {
            frontier.push(entry.compute_leaf_hash(&mut LeafHasher::default()));
        }
        Batch { frames: frames.into(), head: frontier.head() }
    }

    /// Asks the member to cosign a batch that redeems `capability`.
    fn request_cosignature(&self, capability: &Capability) -> Result<PeerResponse, WireError> {
        let feed = self.get_feed();
        let Batch { frames, head } = self.build_batch(capability, &self.holder_key);
        let signed_head = SignedHead::sign(&self.read_feed_key(), head);
        // The incarnation is later than that of the stopped minter process.
        let proposer = Vote { member_index: 0, incarnations: vec![Incarnation { number: 9, boot_id: 9 }] };
        let origin = feed.origin().to_string();
        let chunk = Chunk { origin, base: feed.head(), signed_head, frames, tombstone_records: vec![] };
        self.call_member(MemberRequest::Cosign { proposer, signed_head, chunk: Some(chunk), cosignatures: None })
    }

    /// Makes the member replace its FROST nonces, and returns its commitment to the new ones.
    fn request_commitment(&self) -> SigningCommitments {
        match self.call_member(MemberRequest::CommitNonces) {
            Ok(PeerResponse::FrostPackage(bytes)) => SigningCommitments::deserialize(&bytes).unwrap(),
            response => panic!("expected a commitment, but the error is {:?}", response.err()),
        }
    }

    /// Asks the member for its signature share of `batch.head`. `commitments` are the minter's and the member's.
    fn request_share(&self, commitments: [SigningCommitments; GROUP_SIZE], batch: &Batch) -> Result<(), WireError> {
        let feed = self.get_feed();
        let identifiers = [1, 2].map(|number| Identifier::try_from(number).unwrap());
        let commitments: BTreeMap<_, _> = identifiers.into_iter().zip(commitments).collect();
        let checkpoint_text = batch.head.to_checkpoint_text(feed.origin());
        let package = SigningPackage::new(commitments, checkpoint_text.as_bytes()).serialize().unwrap().into();
        let request = MemberRequest::SignShare { base: feed.head(), frames: batch.frames.clone(), package };
        let response = self.call_member(request)?;
        assert!(matches!(response, PeerResponse::SignatureShare(..)));
        Ok(())
    }
}

impl Drop for ByzantineMinter {
    fn drop(&mut self) {
        RUNTIME.block_on(self.member_service.stop());
    }
}

/// Asserts that the member rejected a request with `expected_kind`, and returns the error's detail.
#[track_caller]
fn expect_rejection<T>(result: Result<T, WireError>, expected_kind: ShardErrorKind) -> String {
    match result.err() {
        Some(WireError::Rejected { kind, detail }) if kind == expected_kind => detail,
        error => panic!("expected a rejection of kind {expected_kind:?}, but the error is {error:?}"),
    }
}

/// Asserts that the member's key store refused a request, and returns the error's detail.
#[track_caller]
fn expect_key_store_failure<T>(result: Result<T, WireError>) -> String {
    match result.err() {
        Some(WireError::ResourceFailed { detail, .. }) => detail,
        error => panic!("expected a key store failure, but the error is {error:?}"),
    }
}

#[test]
fn a_member_replays_each_batch_and_does_not_cosign_a_second_redemption() {
    let minter = ByzantineMinter::start(&[]);
    minter.request_cosignature(&minter.unspent).unwrap();

    let detail = expect_rejection(minter.request_cosignature(&minter.spent), ShardErrorKind::Stopped);
    assert!(detail.contains(&minter.spent.grant().nonce.to_string()), "{detail}");
    let feed = minter.get_feed();
    assert_eq!(feed.get_cosigned_head(feed.size()), None);
    assert_eq!(minter.member_service.list_shard_statuses()[0].state, ShardState::Stopped);
}

#[test]
fn a_holder_checks_the_batch_before_giving_its_share_and_gives_one_share_for_a_nonce() {
    let minter = ByzantineMinter::start(&["--custody", "frost"]);
    // The signature is never aggregated, so any valid commitment serves as the minter's.
    let minter_commitment = minter.request_commitment();
    let request_share = |batch: &Batch| minter.request_share([minter_commitment, minter.request_commitment()], batch);
    let valid_batch = minter.build_batch(&minter.unspent, &minter.holder_key);

    let second_redemption = minter.build_batch(&minter.spent, &minter.holder_key);
    expect_rejection(request_share(&second_redemption), ShardErrorKind::Spent);
    let other_key = SigningKey::from_seed("client", &[1; 32]).unwrap();
    let forged_redemption = minter.build_batch(&minter.unspent, &other_key);
    expect_rejection(request_share(&forged_redemption), ShardErrorKind::InvalidRequest);
    let mismatched_checkpoint = Batch { frames: valid_batch.frames.clone(), head: second_redemption.head };
    expect_rejection(request_share(&mismatched_checkpoint), ShardErrorKind::InvalidRequest);

    let commitments = [minter_commitment, minter.request_commitment()];
    assert_eq!(minter.request_share(commitments, &valid_batch), Ok(()));
    expect_key_store_failure(minter.request_share(commitments, &valid_batch));

    // A FROST share is never exported, even to a minter.
    let public_key = encode_base64(minter.get_feed().key().public_bytes());
    let file_name = format!("signer-{:.32}", Hash::digest(&public_key));
    let fetch_key = PeerRequest::Key(KeyRequest::FetchKey { shard: "main".into(), public_key });
    let detail = expect_key_store_failure(minter.call_peer(fetch_key));
    assert!(detail.contains(&file_name), "{detail}");
}
