//! A member's background loop: it catches up from its group, replays the feed and fetches key files.

use std::{sync::Arc, time::Duration};

use counterfoil_shard::{group::VoteError, signer::KeyBackend};
use counterfoil_verify::{shard::Custody, text};

use super::{GroupMember, jobs::Job, replay::UnsignedBatch};
use crate::{
    blocking::run_blocking,
    error::ServiceError,
    keys::get_key_id_suffix,
    peer::{
        error::PeerError,
        wire::{KeyRequest, MemberRequest, PeerInfo, PeerRequest, PeerResponse, RoutingNotice},
    },
};

const TICK_INTERVAL: Duration = Duration::from_millis(100);
const TICKS_PER_REJOIN_CHECK: u64 = 10;
const TICKS_PER_KEY_FETCH: u64 = 3;
const RPC_TIMEOUT: Duration = Duration::from_secs(1);

impl GroupMember {
    /// Runs the member's jobs every [`TICK_INTERVAL`]. It never returns: the caller drops it when the epoch ends.
    pub async fn run_maintenance(self: Arc<Self>) {
        for tick in 0..=u64::MAX {
            let vote_result = self.regain_vote(tick).await;
            self.record_job_result(Job::Vote, vote_result);
            if self.is_frozen() {
                self.context.network.publish_notice(RoutingNotice::Frozen { epoch: self.record_id() });
            }
            let member = self.clone();
            let replay_result = run_blocking(move || member.replay_and_snapshot()).await;
            self.record_job_result(Job::Replay, replay_result);
            if self.info().can_mint && tick.is_multiple_of(TICKS_PER_KEY_FETCH) {
                self.fetch_missing_keys().await;
            }
            tokio::time::sleep(TICK_INTERVAL).await;
        }
    }

    /// Takes the next step towards having a vote, if the member has none.
    async fn regain_vote(self: &Arc<Self>, tick: u64) -> Result<(), ServiceError> {
        match self.get_vote() {
            Ok(_) => Ok(()),
            Err(VoteError::CatchingUp) => self.catch_up().await,
            Err(superseded) => {
                if tick.is_multiple_of(TICKS_PER_REJOIN_CHECK) {
                    self.rejoin_if_only_process().await;
                }
                Err(PeerError::VoteRejected(superseded).into_service_error())
            }
        }
    }

    /// Has the other members record this process's incarnation, and merges the promises that they return.
    async fn catch_up(self: &Arc<Self>) -> Result<(), ServiceError> {
        let incarnation = self.voter.lock().state.incarnation;
        let request = PeerRequest::Member(self.record_id(), MemberRequest::CatchUp(incarnation));
        let member = self.clone();
        let store_incarnation = run_blocking(move || member.voter.lock().sync_promises(&member.context.state_store));
        // If the incarnation cannot be stored, the first merge below tries again and reports the error.
        let (responses, _) = tokio::join!(self.call_other_members(request), store_incarnation);
        for (sender_index, response) in responses {
            let PeerResponse::Promises(promises) = response else { continue };
            let member = self.clone();
            run_blocking(move || {
                let mut voter = member.voter.lock();
                voter.state.merge_promises(sender_index, promises);
                voter.sync_promises(&member.context.state_store)
            })
            .await?;
        }
        Ok(())
    }

    /// Starts a new incarnation of a superseded process, but only if no member that responds is linked to another
    /// process with the same keys. Otherwise two clones would supersede each other forever.
    async fn rejoin_if_only_process(&self) {
        let responses = self.call_other_members(PeerRequest::GetInfo { epoch: None }).await;
        let has_one_link = |response: &_| matches!(response, &PeerResponse::Info(PeerInfo { link_count: 1, .. }));
        if !responses.is_empty() && responses.iter().all(|(_, response)| has_one_link(response)) {
            self.voter.lock().state.start_next_incarnation();
        }
    }

    /// Returns the successful responses of the group's other processes, each with its member index.
    async fn call_other_members(&self, request: PeerRequest) -> Vec<(usize, PeerResponse)> {
        let witnesses: Vec<_> = self.epoch().group.iter().map(|member| &member.witness).collect();
        self.context.network.collect_responses(witnesses, request, RPC_TIMEOUT).await
    }

    fn replay_and_snapshot(&self) -> Result<(), ServiceError> {
        match self.replay_feed(UnsignedBatch::Keep) {
            Ok(()) => {}
            // This process is the minter, which takes its snapshots as it commits batches.
            Err(PeerError::NotLeader) => return Ok(()),
            Err(error) => return Err(error.into_service_error()),
        }
        let snapshot = self.ledger_replica.lock().encode_snapshot_if_due();
        snapshot.map_or(Ok(()), |snapshot| self.write_snapshot(&snapshot))
    }

    /// Fetches the key files that this replica would need as the minter, from any witness that has them.
    async fn fetch_missing_keys(self: &Arc<Self>) {
        let member = self.clone();
        for public_key in run_blocking(move || member.find_missing_key_files()).await {
            let metadata = self.context.store().metadata();
            let request = KeyRequest::FetchKey { shard: self.epoch().shard.clone(), public_key: public_key.clone() };
            let witnesses = metadata.roster.cosigners();
            let responses = self.context.network.collect_responses(witnesses, PeerRequest::Key(request), RPC_TIMEOUT);
            for (_, response) in responses.await {
                let PeerResponse::SecretKey(secret_text) = response else { continue };
                let key_store = self.context.key_store.clone();
                let public_key = public_key.clone();
                let result = run_blocking(move || key_store.files.import_key(&public_key, &secret_text)).await;
                self.record_job_result(Job::ImportKey, result);
            }
        }
    }

    /// Returns, in base64, the public keys of the purposes and of the feed whose files this replica lacks.
    fn find_missing_key_files(&self) -> Vec<String> {
        let mut public_keys: Vec<String> = {
            let signer = &self.ledger_replica.lock().ledger.signer;
            let purposes = signer.register.purposes.iter().filter(|(_, config)| config.key_backend == KeyBackend::File);
            let key_ids = purposes.filter_map(|(name, _)| signer.purposes.get(name)?.key_id.as_deref());
            key_ids.filter_map(get_key_id_suffix).map(String::from).collect()
        };
        if self.epoch().custody == Custody::File {
            public_keys.push(text::encode_base64(self.epoch().key.public_bytes()));
        }
        public_keys.retain(|public_key| !self.context.key_store.files.has_file(public_key));
        public_keys
    }
}
