//! The error of a call to a peer, and its conversion to and from the wire form.

use counterfoil_shard::{ShardErrorKind, group::VoteError};

use super::wire::WireError;
use crate::error::ServiceError;

/// Why a request to a group member or a minter failed, whether it is in this process or another.
#[derive(Debug)]
pub enum PeerError {
    VoteRejected(VoteError),
    /// The member holds only this many entries.
    Behind(u64),
    /// The receiver is unreachable, not a member of the epoch, or not its minter. The request had no effect.
    NotLeader,
    Rejected(ServiceError),
    /// No valid response arrived, so the request may or may not have had its effect.
    Timeout,
}

impl<E: Into<ServiceError>> From<E> for PeerError {
    fn from(error: E) -> Self {
        Self::Rejected(error.into())
    }
}

impl PeerError {
    /// Converts to the error that a client or an operator sees.
    pub fn into_service_error(self) -> ServiceError {
        match self {
            Self::Rejected(error) => error,
            Self::VoteRejected(VoteError::Frozen) => ServiceError::Frozen,
            Self::VoteRejected(VoteError::CatchingUp) => ServiceError::CatchingUp,
            Self::VoteRejected(VoteError::Superseded | VoteError::ProposerSuperseded(_)) => ServiceError::Superseded,
            Self::VoteRejected(_) | Self::Behind(_) => ServiceError::MemberBehind,
            Self::NotLeader | Self::Timeout => ServiceError::NoResponse,
        }
    }

    /// Converts to the wire form.
    ///
    /// Unless `can_send_resource_failure` returns true, a resource's failure is sent as `Overloaded` with the same detail.
    pub fn into_wire(self, can_send_resource_failure: impl FnOnce() -> bool) -> WireError {
        match self {
            Self::VoteRejected(error) => WireError::VoteRejected(error),
            Self::Behind(size) => WireError::Behind(size),
            Self::NotLeader => WireError::NotLeader,
            Self::Timeout => WireError::Timeout,
            Self::Rejected(error) => {
                let detail = error.format_detail();
                match error.resource_failure() {
                    Some(failure) if can_send_resource_failure() => WireError::ResourceFailed { failure, detail },
                    _ => WireError::Rejected { kind: error.kind(), detail },
                }
            }
        }
    }

    /// Converts an error that another replica sent.
    pub fn from_wire(error: WireError) -> Self {
        match error {
            WireError::VoteRejected(error) => Self::VoteRejected(error),
            WireError::Behind(size) => Self::Behind(size),
            WireError::NotLeader => Self::NotLeader,
            WireError::Timeout => Self::Timeout,
            WireError::Rejected { kind, detail } => ServiceError::Remote { kind, failure: None, detail }.into(),
            WireError::ResourceFailed { failure, detail } => {
                ServiceError::Remote { kind: ShardErrorKind::Overloaded, failure: Some(failure), detail }.into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_api::ErrorCode;

    use super::*;
    use crate::error::{KeyError, ResourceFailure};

    fn create_key_store_error() -> ServiceError {
        KeyError::WrongPin { token_label: "token".into() }.into()
    }

    #[test]
    fn a_resource_failure_is_sent_as_overloaded_below_level_2() {
        let detail = create_key_store_error().format_detail();
        let sent = PeerError::from(create_key_store_error()).into_wire(|| false);
        assert_eq!(sent, WireError::Rejected { kind: ShardErrorKind::Overloaded, detail: detail.clone() });

        let received = PeerError::from_wire(sent).into_service_error();
        assert_eq!(received.code(), ErrorCode::Overloaded);
        assert_eq!(received.format_detail(), detail);
    }

    #[test]
    fn a_resource_failure_keeps_its_code_at_level_2() {
        let detail = create_key_store_error().format_detail();
        let sent = PeerError::from(create_key_store_error()).into_wire(|| true);
        assert_eq!(sent, WireError::ResourceFailed { failure: ResourceFailure::KeyStore, detail: detail.clone() });

        let received = PeerError::from_wire(sent).into_service_error();
        assert_eq!(received.code(), ErrorCode::KeyStore);
        assert_eq!(received.kind(), ShardErrorKind::Overloaded);
        assert_eq!(received.format_detail(), detail);
    }

    #[test]
    fn other_errors_are_sent_alike_at_every_level() {
        let expected = WireError::Rejected { kind: ShardErrorKind::Frozen, detail: ServiceError::Frozen.to_string() };
        for is_level_2 in [false, true] {
            assert_eq!(PeerError::from(ServiceError::Frozen).into_wire(|| is_level_2), expected);
        }
    }
}
