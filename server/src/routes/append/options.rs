//! The query parameters of an append.

use counterfoil_verify::leaf;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

/// The kind of entry that a client may log.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ReceiptKind {
    #[default]
    Receipt,
    Decision,
}

/// The condition for which a response waits.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WaitCondition {
    Quorum,
}

/// The query parameters of `POST /v1/receipts`.
#[derive(Clone, Copy, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AppendOptions {
    /// A decision must have an `outcome`.
    #[param(inline)]
    kind: ReceiptKind,
    /// Add each receipt's proof, after waiting up to a second for the quorum.
    pub proof: bool,
    /// Respond once the quorum has cosigned, or with 202 after five seconds.
    #[param(inline)]
    pub wait: Option<WaitCondition>,
}

impl AppendOptions {
    /// The kind in the leaves of the logged receipts.
    pub fn leaf_kind(&self) -> &'static str {
        match self.kind {
            ReceiptKind::Receipt => leaf::RECEIPT_KIND,
            ReceiptKind::Decision => leaf::DECISION_KIND,
        }
    }
}
