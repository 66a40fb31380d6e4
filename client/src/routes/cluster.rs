//! A replica's status, and the cluster's policy and signed records.

use counterfoil_api::{
    PolicyResponse, RecordRequest, RecordsResponse, RotationRequest, RotationResponse, StatusResponse,
};
use counterfoil_verify::{Policy, record::Record, roster::Roster};
use serde::Serialize;

use crate::{
    Client, Result,
    transport::{Request, Resend},
};

impl Client {
    /// Returns the feeds, peers, shards and alarms of the replica that responds.
    pub async fn get_status(&self) -> Result<StatusResponse> {
        self.transport.fetch_json(Request::get("/v1/status")).await
    }

    /// Succeeds if a replica can append and serve. It needs no token.
    pub async fn check_health(&self) -> Result<()> {
        self.transport.fetch(Request::get("/healthz")).await.map(drop)
    }

    /// Returns the replica's OpenAPI document. It needs no token, so it can show whether a URL is a replica's.
    pub async fn get_openapi_document(&self) -> Result<bytes::Bytes> {
        Ok(self.transport.fetch(Request::get("/openapi.json")).await?.body)
    }

    /// Returns the policy that the replica derives from its roster.
    ///
    /// A proof verified under this policy is only as trustworthy as the replica. Compare the fingerprint out of band
    /// before pinning it.
    pub async fn get_replica_policy(&self) -> Result<PolicyResponse> {
        self.transport.fetch_json(Request::get("/v1/policy")).await
    }

    /// Describes what `pinned` accepts that the replica's policy would not, or returns `None` if it is as strict.
    pub async fn find_policy_weakness(&self, pinned: &Policy) -> Result<Option<String>> {
        let PolicyResponse { policy, retired, .. } = self.get_replica_policy().await?;
        Ok(pinned.describe_weakness(&policy, &retired))
    }

    /// Returns the signed records that the replica holds.
    pub async fn get_records(&self) -> Result<RecordsResponse> {
        self.transport.fetch_json(Request::get("/v1/records")).await
    }

    /// Fetches the replica's records and computes the roster from those that are valid.
    pub async fn get_roster(&self) -> Result<Roster> {
        let RecordsResponse { cluster, records } = self.get_records().await?;
        let mut roster = Roster::new(cluster);
        roster.extend(records);
        Ok(roster)
    }

    /// Logs a record that owners have signed. It is retried on any replica, since a repeat changes nothing.
    pub async fn submit_record(&self, record: &Record) -> Result<()> {
        let request = Request::post_json("/v1/records", &RecordRequest { record: record.clone() }, Resend::AnyReplica)?;
        self.transport.fetch(request).await.map(drop)
    }

    /// Has the replica at [`Client::url`] create its next key, and returns the command that would admit that key.
    ///
    /// It never fails over, because another replica would prepare a rotation of its own key. A retry returns the same
    /// key.
    pub async fn prepare_rotation(&self, request: &RotationRequest) -> Result<RotationResponse> {
        let request = Request::post_json("/v1/rotation", request, Resend::SameReplica)?;
        self.pin_replica().transport.fetch_json(request).await
    }

    /// Posts `body` as JSON to the client's URL itself, such as a monitor's webhook. Delivery is at least once.
    ///
    /// Most errors contain the URL, so do not print them if it is a secret.
    pub async fn post_webhook(&self, body: &(impl Serialize + Sync)) -> Result<()> {
        self.transport.fetch(Request::post_json("", body, Resend::AnyReplica)?).await.map(drop)
    }
}
