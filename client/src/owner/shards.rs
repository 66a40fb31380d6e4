//! Creating a shard, directing its signer, and reviewing its quarantine.

use counterfoil_api::{Case, CaseEdit, CeremonyPlan, QuarantinedBatch, now};
use counterfoil_verify::{
    record::{Change, OwnerCommand, Record},
    shard::{Custody, DirectiveAction, Epoch, Fence},
};

use super::{
    error::{OwnerError, Result},
    session::OwnerSession,
};
use crate::Client;

const FIRST_EPOCH_REASON: &str = "The shard's first epoch.";
const MAX_LINKS_PER_CASE_EDIT: usize = 100;

/// How a shard is run. A field that is `None` takes its default in a new shard, and is unchanged by a ceremony.
#[derive(Debug, Clone, Default)]
pub struct ShardConfig {
    /// The names of the replicas that cosign for the shard.
    pub group: Option<Vec<String>>,
    /// The name of the replica that mints, if the fence is not etcd.
    pub minter: Option<String>,
    /// Where batches are committed.
    pub fence: Option<Fence>,
    /// Where the shard's key is stored.
    pub custody: Option<Custody>,
    /// The number of holders of a threshold key that must sign a batch.
    pub m_code: Option<u16>,
    /// The number of owners that must sign a change of register or policy.
    pub m_pol: Option<u16>,
}

impl ShardConfig {
    /// Returns true if `epoch` has every value that is set here.
    pub fn is_satisfied_by(&self, epoch: &Epoch) -> bool {
        let is_member = |name: &String| epoch.group.iter().any(|member| member.name == *name);
        let is_minter = |name: &String| epoch.group.iter().any(|member| member.can_mint && member.name == *name);
        self.group.as_ref().is_none_or(|names| names.len() == epoch.group.len() && names.iter().all(is_member))
            && self.minter.as_ref().is_none_or(is_minter)
            && self.fence.is_none_or(|fence| fence == epoch.fence)
            && self.custody.as_ref().is_none_or(|custody| *custody == epoch.custody)
            && self.m_code.is_none_or(|m_code| m_code == epoch.thresholds.m_code)
            && self.m_pol.is_none_or(|m_pol| m_pol == epoch.thresholds.m_pol)
    }

    pub(super) fn to_plan(&self, reason: &str) -> CeremonyPlan {
        let Self { group, minter, fence, custody, m_code, m_pol } = self.clone();
        CeremonyPlan { reason: reason.into(), group, minter, fence, custody, m_code, m_pol, ..CeremonyPlan::default() }
    }
}

impl OwnerSession {
    /// Builds the record of a new shard's first epoch. Once it is committed, poll [`super::check_shard_active`].
    pub async fn build_shard(&self, shard: &str, config: &ShardConfig) -> Result<Record> {
        self.build_epoch(shard, &config.to_plan(FIRST_EPOCH_REASON)).await
    }

    /// Builds a directive for the signer of `shard`. It cites the number of directives that the signer has applied.
    pub async fn build_directive(&self, shard: &str, action: DirectiveAction) -> Result<Record> {
        let prior_directive_count = self.client.get_signer_status(shard).await?.directives;
        Ok(Record::new(now(), Change::Directive { shard: shard.into(), prior_directive_count, action }))
    }

    /// Has the replica plan an epoch, checks the result against `plan`, and returns its unsigned record.
    pub(super) async fn build_epoch(&self, shard: &str, plan: &CeremonyPlan) -> Result<Record> {
        let epoch = self.client.plan_epoch(shard, plan).await?;
        let reject = |field| Err(OwnerError::UnexpectedPlan { shard: shard.into(), field });
        if epoch.shard != shard {
            return reject("shard name");
        }
        if epoch.forced && !plan.force {
            return reject("force flag");
        }
        if epoch.directive_signers != self.roster.policy().owners() {
            return reject("list of owners");
        }
        self.build_command(OwnerCommand::Epoch(epoch.into()))
    }
}

/// Opens an audit case that links the quarantine verdict of each of `batches`, which belong to `shard`.
pub async fn open_quarantine_case(client: &Client, shard: &str, batches: &[QuarantinedBatch]) -> Result<Case> {
    let verdicts: Vec<_> = batches.iter().filter_map(|batch| batch.verdict).collect();
    let title = format!("Quarantine review of the shard {shard}");
    let mut edits = verdicts.chunks(MAX_LINKS_PER_CASE_EDIT).map(|links| CaseEdit {
        title: Some(title.clone()),
        link: links.into(),
        ..CaseEdit::default()
    });
    let first_edit = edits.next().ok_or_else(|| OwnerError::NoQuarantineVerdict { shard: shard.into() })?;
    let mut case = client.open_case(&first_edit).await?;
    for edit in edits {
        case = client.edit_case(&case.id, &edit).await?;
    }
    Ok(case)
}
