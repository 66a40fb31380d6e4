//! The messages that replicas exchange about shards.
//!
//! They are encoded with postcard, so the order of every field and variant is fixed. An `epoch` field is the id of
//! the epoch's record.

#![allow(clippy::large_enum_variant, reason = "a message is encoded or handled at once, never stored")]

use std::collections::BTreeMap;

use bytes::Bytes;
use counterfoil_log::{Chunk, CosignedHead, SignedHead};
use counterfoil_shard::{
    ShardErrorKind,
    group::{FreezeReport, Incarnation, Promises, Vote, VoteError},
};
use counterfoil_verify::{
    Hash, Head, VerifierKey,
    note::Signature,
    record::Record,
    shard::{Ballot, Custody, FencingToken},
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::request::ShardResponse;
use crate::error::ResourceFailure;

/// One message on a link.
#[derive(Serialize, Deserialize)]
pub enum PeerEnvelope {
    /// A request, with an id that its sender chose.
    Request(u64, PeerRequest),
    /// The response to the request with that id.
    Response(u64, Result<PeerResponse, WireError>),
    /// A broadcast, which gets no response.
    Notice(RoutingNotice),
}

/// Tells every replica where to send a shard's requests.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum RoutingNotice {
    /// The sender is the epoch's minter, and has a majority.
    Minting { epoch: Hash, token: FencingToken },
    /// The sender is a member that a ceremony has frozen.
    Frozen { epoch: Hash },
}

/// A request to another replica.
#[derive(Clone, Serialize, Deserialize)]
pub enum PeerRequest {
    /// Asks for a [`PeerInfo`].
    GetInfo { epoch: Option<Hash> },
    /// A request to the receiver as a member of the group of that epoch.
    Member(Hash, MemberRequest),
    /// A request to the receiver's key store.
    Key(KeyRequest),
    /// A client's [`ShardRequest`](crate::ShardRequest) as JSON, which may wait `timeout_ms` for a majority.
    Forward { epoch: Hash, json: Bytes, timeout_ms: u64 },
}

/// A request to a member of an epoch's group.
#[derive(Clone, Serialize, Deserialize, strum::IntoStaticStr)]
pub enum MemberRequest {
    /// Asks the member to record the sender's new incarnation, and to return its promises.
    CatchUp(Incarnation),
    /// Asks for a cosignature of `signed_head`. `chunk` has the entries that the member lacks, and `cosignatures`
    /// has those that the minter has collected so far.
    Cosign { proposer: Vote, signed_head: SignedHead, chunk: Option<Chunk>, cosignatures: Option<CosignedHead> },
    /// Asks the member to stop cosigning. `authority` is an owner's freeze directive, or the next epoch's signed record.
    Freeze { authority: Record, ballot: Ballot },
    /// Asks for a vote for the next epoch's record.
    Endorse { record: Record, ballot: Ballot },
    /// Asks for a commitment to fresh FROST nonces.
    CommitNonces,
    /// Asks for a FROST signature share for the batch in `frames`, which follows `base`.
    SignShare { base: Head, frames: Bytes, package: Bytes },
}

/// A request to a replica's key store.
#[derive(Clone, Serialize, Deserialize)]
pub enum KeyRequest {
    /// Asks the receiver to create the key of a new epoch of `shard`, and to return the public key.
    CreateKey { shard: String, custody: Custody },
    /// Asks for a key file, on behalf of a standby or a new minter. `public_key` is in base64.
    FetchKey { shard: String, public_key: String },
    /// Part 1 of distributed key generation, which returns the receiver's public package.
    DkgBegin { session: Hash, group: Vec<VerifierKey>, threshold: u16 },
    /// Part 2, with every holder's public package by member index. The receiver sends a share to each other holder.
    DkgDeal { session: Hash, packages: BTreeMap<usize, Bytes> },
    /// Part 3, which stores the receiver's key share and returns the public key.
    DkgFinish { session: Hash },
    /// A secret share, sent directly between holders. `transcript` is a hash of the packages that the sender received.
    DkgShare { session: Hash, transcript: Hash, share: Zeroizing<Vec<u8>> },
}

/// The result of a [`PeerRequest`] that succeeded.
#[derive(Serialize, Deserialize)]
pub enum PeerResponse {
    /// The request has no result.
    Done,
    /// The response to [`PeerRequest::GetInfo`].
    Info(PeerInfo),
    /// The response to [`MemberRequest::CatchUp`].
    Promises(Promises<Head, Record>),
    /// A vote, with the member's signature of the head or of the activation record.
    Voted(Vote, Signature),
    /// The response to [`MemberRequest::Freeze`].
    Frozen { report: FreezeReport<Head, Record>, has_undrained_outbox: bool },
    /// The public half of a new key.
    PublicKey(VerifierKey),
    /// The contents of a key file.
    SecretKey(Zeroizing<String>),
    /// A nonce commitment, or the public package of a key generation.
    FrostPackage(Bytes),
    /// A signature share, and the nonce commitment for the next share.
    SignatureShare(Bytes, Bytes),
    /// The response to [`PeerRequest::Forward`].
    Forwarded(ShardResponse),
}

/// Describes the process at the other end of a link.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Distinguishes the process from any other with the same keys.
    pub boot_id: u64,
    /// Whether it was started with `--etcd`.
    pub has_etcd: bool,
    /// Whether it has a vote in the epoch that the request named.
    pub can_vote: bool,
    /// How many processes with the caller's key it is linked to.
    pub link_count: usize,
}

/// The result of a [`PeerRequest`] that failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum WireError {
    /// The member did not vote.
    VoteRejected(VoteError),
    /// The member holds only this many entries.
    Behind(u64),
    /// The receiver is not a member of the epoch, or not its minter. The request had no effect.
    NotLeader,
    /// The request failed with this error.
    Rejected { kind: ShardErrorKind, detail: String },
    /// A call that the receiver made for the request got no response.
    Timeout,
    /// A resource of the receiver failed. This variant needs format level 2.
    ResourceFailed { failure: ResourceFailure, detail: String },
}

/// Encodes `value` with postcard.
pub fn encode_postcard(value: &impl Serialize) -> Bytes {
    postcard::to_vec(value).expect("plain data can be encoded in memory").into()
}
