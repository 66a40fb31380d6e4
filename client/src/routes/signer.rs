//! A shard's signer: sign requests, their results and traces, and owners' directives.

use counterfoil_api::{InboxResponse, RecordRequest, SignerMessage, SignerStatus, TraceResponse, now};
use counterfoil_shard::signer::{Ack, SignPayload, SignRequest};
use counterfoil_verify::{Hash, SigningKey, record::Record};

use super::shards::build_shard_path;
use crate::{
    Client, Result,
    transport::{Request, Resend, validate_path_segment},
};

impl Client {
    /// Requests a signature, and returns the request's trace so far. The result stays in the inbox until acknowledged.
    ///
    /// The request is not repeated once it may have reached a replica, because the signer rejects a replay.
    pub async fn sign(
        &self,
        key: &SigningKey,
        shard_and_purpose: [&str; 2],
        destination: Option<String>,
        payload: SignPayload,
    ) -> Result<TraceResponse> {
        let request = SignRequest::new(key, now(), shard_and_purpose, destination, payload);
        self.send_signer_message(&SignerMessage::Request(request)).await
    }

    /// Removes a result from the requester's inbox. It is retried like [`Client::redeem`].
    pub async fn acknowledge_result(&self, key: &SigningKey, result: &TraceResponse) -> Result<TraceResponse> {
        self.send_signer_message(&SignerMessage::Ack(Ack::new(key, &result.shard, result.id))).await
    }

    /// Sends a sign request or an acknowledgement that the caller has signed.
    pub async fn send_signer_message(&self, message: &SignerMessage) -> Result<TraceResponse> {
        let resend = match message {
            SignerMessage::Request(_) => Resend::Never,
            SignerMessage::Ack(_) => Resend::UntilResponse,
        };
        self.transport.fetch_json(Request::post_json("/v1/pipe/send", message, resend)?).await
    }

    /// Returns the oldest 64 results that `requester` has not acknowledged.
    pub async fn get_inbox(&self, shard: &str, requester: &str) -> Result<Vec<TraceResponse>> {
        let path = format!("/v1/pipe/inbox/{}", validate_path_segment("requester name", requester)?);
        let inbox: InboxResponse = self.transport.fetch_json(Request::get(path).with_parameter("shard", shard)).await?;
        Ok(inbox.results)
    }

    /// Returns the trace of the sign request with this id.
    pub async fn get_trace(&self, id: &Hash) -> Result<TraceResponse> {
        self.transport.fetch_json(Request::get(format!("/v1/traces/{id}"))).await
    }

    /// Returns the signer's register, and the state of each purpose, requester and pending request.
    pub async fn get_signer_status(&self, shard: &str) -> Result<SignerStatus> {
        self.transport.fetch_json(Request::get(build_shard_path(shard, "/signer")?)).await
    }

    /// Returns the SHA-256 of the policy file that the shard's owners have approved under `name`.
    pub async fn get_signed_policy_hash(&self, shard: &str, name: &str) -> Result<Option<Hash>> {
        Ok(self.get_signer_status(shard).await?.policies.get(name).copied())
    }

    /// Has the signer apply a directive that owners have signed, and returns its status afterwards.
    ///
    /// It is retried on any replica, since the signer applies a directive once. If a retry is refused, an earlier
    /// attempt may have applied it, so the call fails with that attempt's transient error.
    pub async fn submit_directive(&self, shard: &str, record: &Record) -> Result<SignerStatus> {
        let path = build_shard_path(shard, "/directives")?;
        let body = RecordRequest { record: record.clone() };
        self.transport.fetch_json(Request::post_json(path, &body, Resend::RejectedIfApplied)?).await
    }
}
