//! Stops a broker from authorizing requests while the owners have signed other rules than those it runs with.

use std::sync::atomic::{AtomicBool, Ordering};

use counterfoil_verify::Hash;

use crate::{
    error::{Error, Result},
    rules::Rules,
    shard_gateway::ShardGateway,
};

/// The result of the latest comparison of the broker's rules with the signed ones.
pub struct RulesGuard {
    name: String,
    digest: Hash,
    is_superseded: AtomicBool,
}

impl RulesGuard {
    pub fn new(rules: &Rules) -> Self {
        Self { name: rules.name.clone(), digest: rules.digest, is_superseded: AtomicBool::new(false) }
    }

    /// Fetches the signed digest, and fails if it differs. If the shard is unavailable, the last result stays in force.
    pub async fn compare_with_shard(&self, shard: &ShardGateway) -> Result<()> {
        let signed_digest = shard.get_signed_rules_digest(&self.name).await?;
        self.is_superseded.store(signed_digest.is_some_and(|digest| digest != self.digest), Ordering::Relaxed);
        self.check_current()
    }

    /// Fails if the latest comparison found other rules signed under the same name.
    pub fn check_current(&self) -> Result<()> {
        if self.is_superseded.load(Ordering::Relaxed) {
            return Err(Error::RulesSuperseded { name: self.name.clone() });
        }
        Ok(())
    }
}
