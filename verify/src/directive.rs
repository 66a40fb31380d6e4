//! The actions that owners can direct a shard's signer to take.

use serde::{Deserialize, Serialize};

use crate::Hash;

/// The mode that owners set for a purpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Mode {
    /// Requests are evaluated and traced, but not signed.
    Shadow,
    /// Requests that the rules admit are signed.
    Armed,
}

/// The content of a directive.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum DirectiveAction {
    /// Replaces the register.
    Register {
        /// The new register, in TOML.
        text: String,
    },
    /// Sets a purpose's mode.
    Mode {
        /// The purpose's name.
        purpose: String,
        /// The new mode.
        mode: Mode,
    },
    /// Stops all signing for a purpose.
    Kill {
        /// The purpose's name.
        purpose: String,
    },
    /// Ends the kill of a purpose, and puts it in shadow mode.
    #[serde(rename = "lift")]
    LiftKill {
        /// The purpose's name.
        purpose: String,
    },
    /// Puts a suspended requester on probation.
    Reinstate {
        /// The requester's name.
        requester: String,
    },
    /// Ends the hold on a request.
    Release {
        /// The request's id.
        request: Hash,
    },
    /// Approves a policy file.
    Policy {
        /// The name of the component that loads the file.
        name: String,
        /// The file's digest.
        sha256: Hash,
    },
    /// Begins a ceremony: the group cosigns no further batch of the epoch.
    Freeze {
        /// The id of the epoch's record.
        epoch: Hash,
    },
}

impl DirectiveAction {
    /// The number of owners who must sign, in a shard whose owner threshold is `m_pol`. An action that stops the signer
    /// or concerns a single request cannot wait for a second owner, so it needs one.
    pub fn required_signature_count(&self, m_pol: u16) -> usize {
        match self {
            Self::Kill { .. } | Self::Freeze { .. } | Self::Release { .. } => 1,
            _ => m_pol.into(),
        }
    }
}
