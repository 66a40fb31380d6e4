//! Tickets: authorized requests that an agent holds, and presents later for execution.

#[cfg(test)]
mod golden;

use counterfoil_verify::{Hash, SigningKey, VerifierKey, shard::Capability, text};
use serde::{Deserialize, Serialize};

use crate::{format_version::FormatVersion, request::Request};

/// An allowed or approved request, with its capability. Any broker with the issuer's key executes it, at most once.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ticket {
    pub(crate) version: FormatVersion,
    /// The signature does not cover this directly: the shard redeems the capability only for this request's digest.
    pub(crate) request: Request,
    pub(crate) capability: String,
    /// The ids of the request's receipts so far.
    pub(crate) refs: Vec<Hash>,
    #[serde(rename = "by_person")]
    pub(crate) is_manually_approved: bool,
    /// The issuer's signature of the capability's id, `is_manually_approved` and `refs`, in base64.
    ///
    /// Any requester can mint a capability with the broker as its holder. This shows that the broker authorized it.
    pub(crate) signature: String,
}

impl Ticket {
    /// Returns a ticket signed with the broker's `key`.
    pub(crate) fn new(
        key: &SigningKey,
        request: Request,
        capability: &Capability,
        refs: Vec<Hash>,
        is_manually_approved: bool,
    ) -> Self {
        let signature = key.sign_bytes(format_signed_text(capability, &refs, is_manually_approved).as_bytes());
        Self {
            version: FormatVersion,
            request,
            capability: capability.to_string(),
            refs,
            is_manually_approved,
            signature: text::encode_base64(signature),
        }
    }

    /// Returns true if `key` signed this ticket. `capability` is the parsed form of the ticket's.
    pub(crate) fn is_signed_by(&self, key: &VerifierKey, capability: &Capability) -> bool {
        let signed_text = format_signed_text(capability, &self.refs, self.is_manually_approved);
        text::decode_base64(&self.signature)
            .is_some_and(|signature| key.verify_bytes(signed_text.as_bytes(), &signature).is_ok())
    }
}

fn format_signed_text(capability: &Capability, refs: &[Hash], is_manually_approved: bool) -> String {
    let ref_lines: String = refs.iter().map(|id| format!("{id}\n")).collect();
    format!("counterfoil ticket v1\n{}\n{is_manually_approved}\n{ref_lines}", capability.id())
}
