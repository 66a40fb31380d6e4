//! The ceremony, which is the only way to a shard's next epoch.
//!
//! The coordinator freezes the shard and signs the planned record (steps 1 to 3). The witness repeats its values and
//! signs it. Committing it activates the epoch (step 4) and runs the post-check (steps 5 to 7).

use std::{io, time::Duration};

use counterfoil_api::{CeremonyPlan, CeremonyReport, ReadBack, ShardDetail, ShardStatus, now};
use counterfoil_verify::{
    Hash, SigningKey,
    record::{Change, Record},
    shard::{DirectiveAction, Epoch},
};

use super::{
    ceremony_record::CeremonyRecord,
    error::{OwnerError, Result},
    session::OwnerSession,
    shards::ShardConfig,
};
use crate::Client;

/// For this long after a finished ceremony, a run with the same reason counts as a retry of it.
const RETRY_WINDOW: Duration = Duration::from_hours(1);
/// Indexes into `CEREMONY_STEPS`.
const ACTIVATION_STEP_INDEX: usize = 3;
const FIRST_REPORT_STEP_INDEX: usize = 4;

/// What the owners want of a ceremony.
#[derive(Debug, Clone)]
pub struct CeremonyRequest {
    /// The shard's name.
    pub shard: String,
    /// Why the ceremony is held, in one sentence.
    pub reason: String,
    /// Proceed even if the group has lost its majority. Final entries may then be quarantined.
    pub force: bool,
    /// If the shard is contested: the id of the epoch record whose entries are kept.
    pub retained_record: Option<Hash>,
    /// The settings that change in the new epoch.
    pub config: ShardConfig,
}

/// Values that the coordinator reads aloud, and that the witness repeats.
#[derive(Debug, Clone, Copy)]
pub enum ReadBackPrompt<'a> {
    /// The shard's current epoch and token, before it is frozen.
    Current(&'a ShardStatus),
    /// The planned epoch and token, before the witness signs.
    Planned(&'a Epoch),
}

impl ReadBackPrompt<'_> {
    /// The correct response.
    pub fn to_expected(self) -> ReadBack {
        match self {
            Self::Current(status) => ReadBack { epoch: status.epoch, token: status.token },
            Self::Planned(epoch) => ReadBack { epoch: epoch.epoch, token: epoch.token },
        }
    }
}

/// The progress of a ceremony after both owners have signed.
#[derive(Debug, Clone, Copy)]
pub enum CeremonyEvent<'a> {
    /// An earlier run with the same reason has activated its epoch, so only its post-check remains.
    Resumed,
    /// Another attempt at this epoch may already have had a majority, so its record was activated instead.
    OtherRecordAdopted,
    /// Consecutive steps have been completed.
    StepsCompleted {
        /// The index of the first in [`CEREMONY_STEPS`](counterfoil_shard::ceremony::CEREMONY_STEPS).
        first_index: usize,
        /// The evidence of each.
        evidence: &'a [String],
    },
}

/// The people who hold a ceremony. Its methods are called on the ceremony's task, and block it.
pub trait CeremonyParticipants {
    /// Returns the epoch and token as the witness repeats them.
    fn read_back(&mut self, prompt: ReadBackPrompt<'_>) -> io::Result<ReadBack>;

    /// Receives a progress event.
    fn report_progress(&mut self, event: CeremonyEvent<'_>);
}

/// Participants who accept the values that the replica reports, and ignore progress.
#[derive(Debug, Clone, Copy)]
pub struct Unattended;

impl CeremonyParticipants for Unattended {
    fn read_back(&mut self, prompt: ReadBackPrompt<'_>) -> io::Result<ReadBack> {
        Ok(prompt.to_expected())
    }

    fn report_progress(&mut self, _event: CeremonyEvent<'_>) {}
}

/// A ceremony whose post-check has passed.
#[derive(Debug, Clone)]
pub struct CeremonyOutcome {
    /// The record that is in force.
    pub record: CeremonyRecord,
    /// The evidence of steps 5 to 7. That of the earlier steps is in the record.
    pub report: CeremonyReport,
    /// Whether another attempt's record was activated instead, or `None` if an earlier run did the activation.
    pub is_adopted: Option<bool>,
}

impl OwnerSession {
    /// Runs steps 1 to 3, and returns the record signed by `coordinator`. The shard stays frozen until a commit.
    pub async fn propose_ceremony(
        &self,
        request: &CeremonyRequest,
        coordinator: &SigningKey,
        participants: &mut impl CeremonyParticipants,
    ) -> Result<CeremonyRecord> {
        let shard = &request.shard;
        Epoch::validate_reason(&request.reason).map_err(OwnerError::RecordRejected)?;
        let status = self.client.get_shard(shard).await?.status;
        if request.retained_record.is_none() && !status.rivals.is_empty() {
            let records = [&[status.record], status.rivals.as_slice()].concat();
            return Err(OwnerError::ShardContested { shard: shard.clone(), records });
        }
        let read_back = participants.read_back(ReadBackPrompt::Current(&status)).map_err(OwnerError::ReadBackFailed)?;

        let action = DirectiveAction::Freeze { epoch: request.retained_record.unwrap_or(status.record) };
        let freeze = Record::new(now(), Change::Directive { shard: shard.clone(), prior_directive_count: 0, action });
        let plan = CeremonyPlan {
            freeze: Some(freeze.signed_with(coordinator)),
            read_back: Some(read_back),
            force: request.force,
            ..request.config.to_plan(&request.reason)
        };
        CeremonyRecord::from_record(self.build_epoch(shard, &plan).await?.signed_with(coordinator))
    }

    /// Runs all seven steps with both keys. `witness` may be the recovery key.
    ///
    /// If an earlier run with the same reason was interrupted after its activation, this finishes that one instead.
    pub async fn run_ceremony(
        &self,
        request: &CeremonyRequest,
        coordinator: &SigningKey,
        witness: &SigningKey,
        participants: &mut impl CeremonyParticipants,
    ) -> Result<CeremonyOutcome> {
        self.require_two_owners(coordinator, witness)?;
        let detail = self.client.get_shard(&request.shard).await?;
        if let Some(record) = find_resumable_record(&detail, request)? {
            participants.report_progress(CeremonyEvent::Resumed);
            let report = finish_ceremony(&self.client, &record, participants).await?;
            return Ok(CeremonyOutcome { record, report, is_adopted: None });
        }
        let proposed = self.propose_ceremony(request, coordinator, participants).await?;
        let signed = sign_as_witness(&proposed, witness, participants)
            .map_err(|error| OwnerError::ShardLeftFrozen { shard: request.shard.clone(), source: Box::new(error) })?;
        commit_ceremony(&self.client, &signed, participants).await
    }

    fn require_two_owners(&self, coordinator: &SigningKey, witness: &SigningKey) -> Result<()> {
        let coordinator = coordinator.verifier();
        let witness = witness.verifier();
        let owners = self.roster.policy().owners();
        let recovery_key = self.get_owner_set().ok().and_then(|owner_set| owner_set.recovery);
        let can_witness = owners.contains(witness) || recovery_key.as_ref() == Some(witness);
        if coordinator.public_bytes() == witness.public_bytes() || !owners.contains(coordinator) || !can_witness {
            return Err(OwnerError::TwoOwnersRequired);
        }
        Ok(())
    }
}

/// Returns the shard's last record if `request` is a retry of its ceremony. It fails if only the reason is reused.
fn find_resumable_record(detail: &ShardDetail, request: &CeremonyRequest) -> Result<Option<CeremonyRecord>> {
    let last_ceremony = detail.records.last().and_then(|record| CeremonyRecord::from_record(record.clone()).ok());
    let Some(ceremony) = last_ceremony else { return Ok(None) };
    if !detail.status.rivals.is_empty() || ceremony.epoch().reason != request.reason.trim() {
        return Ok(None);
    }
    // The replica logs the report even if its caller has disconnected, so only the age identifies a retry.
    let record = ceremony.as_record();
    let has_report = detail.sheets.iter().any(|report| report.record == record.id());
    let age = Duration::from_millis(now().0.saturating_sub(record.time().0));
    if (has_report && age > RETRY_WINDOW) || !request.config.is_satisfied_by(ceremony.epoch()) {
        return Err(OwnerError::ReasonReused { time: record.time() });
    }
    Ok(Some(ceremony))
}

/// Signs `ceremony` with `witness` once the participants have repeated its epoch and token. It needs no network.
pub fn sign_as_witness(
    ceremony: &CeremonyRecord,
    witness: &SigningKey,
    participants: &mut impl CeremonyParticipants,
) -> Result<CeremonyRecord> {
    let record = ceremony.as_record();
    if record.note().signatures.iter().any(|signature| witness.verifier().matches_signature(signature)) {
        return Err(OwnerError::AlreadySigned { signer: witness.verifier().name().into() });
    }
    let prompt = ReadBackPrompt::Planned(ceremony.epoch());
    let read_back = participants.read_back(prompt).map_err(OwnerError::ReadBackFailed)?;
    if read_back != prompt.to_expected() {
        return Err(OwnerError::ReadBackMismatch { epoch: read_back.epoch, token: read_back.token });
    }
    CeremonyRecord::from_record(record.signed_with(witness))
}

/// Runs steps 4 to 7 for a record that two owners have signed. It is safe to repeat.
pub async fn commit_ceremony(
    client: &Client,
    ceremony: &CeremonyRecord,
    participants: &mut impl CeremonyParticipants,
) -> Result<CeremonyOutcome> {
    let activated = client.activate_epoch(ceremony.as_record()).await?.record;
    let is_adopted = activated.id() != ceremony.as_record().id();
    if is_adopted {
        participants.report_progress(CeremonyEvent::OtherRecordAdopted);
    }
    let record = CeremonyRecord::from_record(activated)?;
    // Another replica may not have received the activation yet.
    let report = finish_ceremony(&client.pin_replica(), &record, participants).await?;
    Ok(CeremonyOutcome { record, report, is_adopted: Some(is_adopted) })
}

/// Returns the report of an activated record, and runs the post-check if none has been logged.
async fn finish_ceremony(
    client: &Client,
    ceremony: &CeremonyRecord,
    participants: &mut impl CeremonyParticipants,
) -> Result<CeremonyReport> {
    let epoch = ceremony.epoch();
    let record_id = ceremony.as_record().id();
    let evidence = epoch.evidence.get(ACTIVATION_STEP_INDEX..).unwrap_or_default();
    participants.report_progress(CeremonyEvent::StepsCompleted { first_index: ACTIVATION_STEP_INDEX, evidence });

    let ShardDetail { status, sheets: reports, .. } = client.get_shard(&epoch.shard).await?;
    let result = match reports.into_iter().find(|report| report.record == record_id) {
        Some(report) => Ok(report),
        None if status.record != record_id && status.rivals.is_empty() => {
            Err(OwnerError::Superseded { current_record: status.record })
        }
        None => client.run_post_check(&epoch.shard).await.map_err(OwnerError::from),
    };
    let report =
        result.map_err(|error| OwnerError::PostCheckIncomplete { epoch: epoch.epoch, source: Box::new(error) })?;
    let evidence = &report.evidence;
    participants.report_progress(CeremonyEvent::StepsCompleted { first_index: FIRST_REPORT_STEP_INDEX, evidence });
    Ok(report)
}
