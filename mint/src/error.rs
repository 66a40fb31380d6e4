//! The errors of the shard service, and the stable code of each.
//!
//! A message does not repeat its source. [`ServiceError::format_detail`] gives the whole chain.

mod ceremony;
mod etcd;
mod keys;
mod replay;
mod request;

use std::{io, path::PathBuf, sync::Arc};

pub use ceremony::CeremonyError;
use counterfoil_api::{ErrorCode, format_error_chain};
use counterfoil_log::ErrorKind as LogErrorKind;
use counterfoil_shard::{ShardError, ShardErrorKind};
use counterfoil_verify::{Hash, shard::FencingToken};
pub use etcd::EtcdError;
pub use keys::KeyError;
pub use replay::ReplayError;
pub use request::RequestError;
use serde::{Deserialize, Serialize};

/// The failure of a resource that a shard depends on.
///
/// The kind of each is [`ShardErrorKind::Overloaded`], so each is retried and none is logged as a decision. Peers
/// exchange this enum with postcard: the order of the variants is fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResourceFailure {
    /// Stored data is corrupt.
    Corruption,
    /// The disk, the bucket or sled failed.
    Storage,
    /// A key store failed or is misconfigured.
    KeyStore,
    /// etcd is unreachable or not configured.
    Etcd,
}

/// An error of the shard service.
#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    /// The ledger rules or the signer rejected an event.
    #[error(transparent)]
    Shard(#[from] ShardError),
    /// A client's or a peer's request was rejected.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A step of a ceremony failed.
    #[error(transparent)]
    Ceremony(#[from] CeremonyError),
    /// A key store failed.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// etcd failed or is misconfigured.
    #[error(transparent)]
    Etcd(#[from] EtcdError),
    /// An operation on the replica's feeds or data directory failed.
    #[error(transparent)]
    Log(#[from] counterfoil_log::Error),
    /// A name, key or record is invalid.
    #[error(transparent)]
    Verify(#[from] counterfoil_verify::Error),
    /// A batch that a minter wants signed breaks the ledger rules.
    #[error(transparent)]
    InvalidBatch(ReplayError),
    /// Another replica returned this error.
    #[error("{detail}")]
    Remote { kind: ShardErrorKind, failure: Option<ResourceFailure>, detail: String },

    #[error("there is no shard {shard:?}; `counterfoil signer setup` creates the first")]
    ShardNotFound { shard: String },
    #[error("a ceremony has ended the epoch of feed {origin}")]
    EpochEnded { origin: String },
    #[error("two ceremonies of shard {shard} tie; `counterfoil ceremony propose --keep RECORD` names both")]
    Contested { shard: String },
    #[error("the present owners have not kept the record of shard {shard}; only a ceremony can restart it")]
    RecordNotEffective { shard: String },
    #[error("the feed of shard {shard} has forked; only a ceremony can restart it")]
    Forked { shard: String },
    #[error("the feed of shard {shard} breaks the ledger rules, and only a ceremony can restart it")]
    InvalidFeed { shard: String, source: Arc<ReplayError> },
    #[error("the shard is frozen for a ceremony; try again once the ceremony has ended")]
    Frozen,
    #[error("the shard has no minter with a majority of its group; try again, a redemption with the same attempt id")]
    NoMajority,

    #[error("the member is catching up from its group")]
    CatchingUp,
    #[error("another process has started with this replica's keys; stop one of the two")]
    Superseded,
    #[error("the member lacks entries that its group holds")]
    MemberBehind,
    #[error("the replica did not respond")]
    NoResponse,
    #[error("the response of member {member} is not its own vote")]
    InvalidVote { member: String },

    #[error("another minter has moved the fence, so the batch with token {token} was not committed")]
    Fenced { token: FencingToken },
    #[error("the signer state {hash} that the ceremony handed over has not reached this replica")]
    HandoverMissing { hash: Hash },
    #[error("the ledger rejected the first entry of the minter's term")]
    FirstEntryRejected(#[source] Box<ServiceError>),
    #[error("the key store signed a checkpoint of feed {origin} with a key other than the one in the epoch record")]
    WrongFeedKey { origin: String },
    #[error("cannot start the minter thread")]
    SpawnMinter(#[source] io::Error),

    #[error("cannot use {} (if this persists, stop the replica and move that directory aside)", directory.display())]
    StateStore { directory: PathBuf, source: Box<sled::Error> },
    #[error("the JSON of {subject} is invalid")]
    InvalidJson { subject: &'static str, source: serde_json::Error },
}

impl ServiceError {
    /// Returns the stable code that a client receives.
    pub fn code(&self) -> ErrorCode {
        match self.resource_failure() {
            Some(ResourceFailure::Corruption) => ErrorCode::Damaged,
            Some(ResourceFailure::Storage) => ErrorCode::Storage,
            Some(ResourceFailure::KeyStore) => ErrorCode::KeyStore,
            Some(ResourceFailure::Etcd) => ErrorCode::Etcd,
            None => self.kind().into(),
        }
    }

    /// Returns the message followed by its causes.
    pub fn format_detail(&self) -> String {
        format_error_chain(self)
    }

    /// Returns true if a mint or redemption that fails with this error is logged as a decision.
    pub fn is_logged_as_decision(&self) -> bool {
        self.kind().is_logged_as_decision()
    }

    /// Returns the class that decides retries, alarms and admission counts, and that every release can decode.
    pub(crate) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::Shard(error) => error.kind(),
            Self::Request(error) => error.kind(),
            Self::Ceremony(error) => error.kind(),
            Self::Etcd(error) => error.kind(),
            Self::InvalidBatch(error) => error.kind(),
            Self::Remote { kind, .. } => *kind,
            Self::Log(error) => match error.kind() {
                LogErrorKind::InvalidInput => ShardErrorKind::InvalidRequest,
                LogErrorKind::Refused => ShardErrorKind::Forbidden,
                _ => ShardErrorKind::Overloaded,
            },
            Self::ShardNotFound { .. } => ShardErrorKind::NotFound,
            Self::EpochEnded { .. } => ShardErrorKind::StaleEpoch,
            Self::Contested { .. } => ShardErrorKind::Contested,
            Self::RecordNotEffective { .. } | Self::Forked { .. } | Self::InvalidFeed { .. } => ShardErrorKind::Stopped,
            Self::Frozen => ShardErrorKind::Frozen,
            Self::Fenced { .. } => ShardErrorKind::StaleToken,
            Self::NoMajority | Self::CatchingUp | Self::Superseded | Self::MemberBehind | Self::NoResponse => {
                ShardErrorKind::NoMajority
            }
            Self::Verify(_)
            | Self::InvalidVote { .. }
            | Self::FirstEntryRejected(_)
            | Self::WrongFeedKey { .. }
            | Self::InvalidJson { .. } => ShardErrorKind::InvalidRequest,
            Self::Key(_) | Self::HandoverMissing { .. } | Self::SpawnMinter(_) | Self::StateStore { .. } => {
                ShardErrorKind::Overloaded
            }
        }
    }

    /// Returns which resource failed, if the error is a resource's failure.
    pub(crate) fn resource_failure(&self) -> Option<ResourceFailure> {
        if self.kind() != ShardErrorKind::Overloaded {
            return None;
        }
        match self {
            Self::Key(_) => Some(ResourceFailure::KeyStore),
            Self::Etcd(_) => Some(ResourceFailure::Etcd),
            Self::StateStore { .. } => Some(ResourceFailure::Storage),
            Self::Log(error) => match error.kind() {
                LogErrorKind::Corrupt => Some(ResourceFailure::Corruption),
                LogErrorKind::Conflict | LogErrorKind::Behind => None,
                _ => Some(ResourceFailure::Storage),
            },
            Self::Remote { failure, .. } => *failure,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_log::{
        Replica, ReplicaOptions,
        disk::{Access, Dir},
    };

    use super::*;

    #[test]
    fn resource_failures_have_precise_codes_and_are_handled_as_overload() {
        let directory = tempfile::tempdir().unwrap();
        let disk_error = Dir::local(directory.path()).open("missing", Access::Read).err().unwrap();
        let sled_error = Box::new(sled::Error::Io(io::ErrorKind::StorageFull.into()));
        let options = || ReplicaOptions::new(counterfoil_api::now);
        drop(Replica::open(Dir::local(directory.path()), options()).unwrap());
        std::fs::write(directory.path().join("replica.json"), "not JSON").unwrap();
        let corruption_error = Replica::open(Dir::local(directory.path()), options()).err().unwrap();
        let cases = [
            (corruption_error.into(), ErrorCode::Damaged),
            (disk_error.into(), ErrorCode::Storage),
            (ServiceError::StateStore { directory: "shards".into(), source: sled_error }, ErrorCode::Storage),
            (KeyError::WrongPin { token_label: "token".into() }.into(), ErrorCode::KeyStore),
            (EtcdError::NotConfigured { shard: "main".into() }.into(), ErrorCode::Etcd),
            (EtcdError::Request(Box::new(tonic::Status::unavailable("down"))).into(), ErrorCode::Etcd),
            (RequestError::BatchFull.into(), ErrorCode::Overloaded),
        ];
        for (error, expected_code) in cases {
            assert_eq!(error.code(), expected_code, "{error:?}");
            assert_eq!(error.code().http_status(), 503, "{error:?}");
            assert_eq!(error.kind(), ShardErrorKind::Overloaded, "{error:?}");
            assert!(!error.is_logged_as_decision(), "{error:?}");
        }
    }

    #[test]
    fn an_invalid_etcd_endpoint_is_not_an_outage() {
        assert_eq!(ServiceError::from(EtcdError::CredentialsInUrl).code(), ErrorCode::InvalidRequest);
    }

    #[test]
    fn the_detail_has_each_cause_once() {
        let cause = Arc::new(ReplayError::InvalidSignature);
        let error = ServiceError::InvalidFeed { shard: "main".into(), source: cause.clone() };
        assert_eq!(error.format_detail().matches(&cause.to_string()).count(), 1);
    }
}
