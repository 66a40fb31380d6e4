//! Shards, and the replica's steps of a ceremony.

use counterfoil_api::{ActivateResponse, CeremonyPlan, CeremonyReport, RecordRequest, ShardDetail};
use counterfoil_verify::{record::Record, shard::Epoch};

use crate::{
    Client, Result,
    transport::{Request, Resend, validate_path_segment},
};

impl Client {
    /// Returns a shard's status, epoch records, ceremony reports and quarantine.
    pub async fn get_shard(&self, shard: &str) -> Result<ShardDetail> {
        self.transport.fetch_json(Request::get(build_shard_path(shard, "")?)).await
    }

    /// Has a replica draft a shard's first or next epoch. If `plan` has a freeze directive, this freezes the shard.
    ///
    /// The result is unverified: check it before an owner signs it. The request is retried only on the replica that
    /// may have received it, which runs one ceremony step at a time.
    pub async fn plan_epoch(&self, shard: &str, plan: &CeremonyPlan) -> Result<Epoch> {
        let request = Request::post_json(build_shard_path(shard, "/plan")?, plan, Resend::SameReplica)?;
        self.transport.fetch_json(request).await
    }

    /// Activates a ceremony's signed record. It is retried on any replica, since a repeat changes nothing.
    pub async fn activate_epoch(&self, record: &Record) -> Result<ActivateResponse> {
        let body = RecordRequest { record: record.clone() };
        self.transport.fetch_json(Request::post_json("/v1/activations", &body, Resend::AnyReplica)?).await
    }

    /// Runs the post-check of the ceremony that began a shard's current epoch, and logs its report.
    ///
    /// It is retried only on the replica that may have received it, which returns the report if it has logged one.
    pub async fn run_post_check(&self, shard: &str) -> Result<CeremonyReport> {
        let request = Request::post_json(build_shard_path(shard, "/post-check")?, &(), Resend::SameReplica)?;
        self.transport.fetch_json(request).await
    }
}

pub(super) fn build_shard_path(shard: &str, suffix: &str) -> Result<String> {
    Ok(format!("/v1/shards/{}{suffix}", validate_path_segment("shard name", shard)?))
}
