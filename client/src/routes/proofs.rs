//! Single receipts and entries, and their inclusion proofs.

use std::time::Duration;

use counterfoil_api::LoggedReceipt;
use counterfoil_verify::{self as verify, Hash, Proof};
use reqwest::StatusCode;
use tokio::time::Instant;

use crate::{Client, Error, ProofMismatch, Result, transport::Request};

/// How long [`Client::get_proof`] waits for cosignatures. A policy may need other witnesses than the fastest ones.
const COSIGNATURE_TIMEOUT: Duration = Duration::from_secs(2);
const COSIGNATURE_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A proof as a replica sent it, and the result of checking it.
#[derive(Debug, Clone)]
pub struct ProofResponse {
    /// The proof, even if it failed the check.
    pub proof: Proof,
    /// The result of the check. A transient error means that the proof only lacks cosignatures.
    pub verdict: Result<ProofVerdict>,
}

/// What is known about a proof that has not failed a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProofVerdict {
    /// It verifies under the client's policy. If it has no body, that does not show which receipt it is for.
    Verified,
    /// The client has no policy. The replica reports that the proof has the cluster's quorum.
    Unverified,
}

/// A receipt's proof, with its body, that has been verified under a policy. Only a client can construct it.
#[derive(Debug, Clone)]
pub struct VerifiedProof {
    id: Hash,
    proof: Proof,
}

impl VerifiedProof {
    /// The id of the receipt that it proves.
    pub fn id(&self) -> Hash {
        self.id
    }

    /// The proof, which displays as a `.tlog-proof` file.
    pub fn proof(&self) -> &Proof {
        &self.proof
    }
}

/// What a proof must show.
#[derive(Clone, Copy)]
struct ExpectedProof {
    id: Option<Hash>,
    has_body: bool,
}

impl Client {
    /// Returns a receipt and all its placements.
    pub async fn get_receipt(&self, id: Hash) -> Result<LoggedReceipt> {
        self.transport.fetch_json(Request::get(format!("/v1/receipts/{id}"))).await
    }

    /// Returns the entry at `index` in a feed, of any kind. An erased entry fails with the code `erased`.
    pub async fn get_entry(&self, origin: &str, index: u64) -> Result<LoggedReceipt> {
        self.transport.fetch_json(Request::get(build_entry_path(origin, index))).await
    }

    /// Returns a receipt's proof, verified under the client's policy and bound to `id`.
    pub async fn get_verified_proof(&self, id: Hash) -> Result<VerifiedProof> {
        self.require_verifier()?;
        let ProofResponse { proof, verdict } = self.get_proof(id, true).await?;
        verdict.map(|_| VerifiedProof { id, proof })
    }

    /// Returns a receipt's proof, checked under the client's policy if it has one.
    ///
    /// It waits about two seconds for missing cosignatures, then returns the best proof so far.
    pub async fn get_proof(&self, id: Hash, include_body: bool) -> Result<ProofResponse> {
        let deadline = Instant::now() + COSIGNATURE_TIMEOUT;
        loop {
            let request = Request::get(format!("/v1/receipts/{id}/proof")).with_parameter("body", include_body);
            let response = self.fetch_proof(request, ExpectedProof { id: Some(id), has_body: include_body }).await?;
            if !response.verdict.as_ref().is_err_and(Error::is_transient) || Instant::now() >= deadline {
                return Ok(response);
            }
            tokio::time::sleep(COSIGNATURE_POLL_INTERVAL).await;
        }
    }

    /// Returns the proof of the entry at `index` in a feed, checked under the client's policy if it has one.
    pub async fn get_entry_proof(&self, origin: &str, index: u64) -> Result<ProofResponse> {
        let request = Request::get(format!("{}/proof", build_entry_path(origin, index)));
        let mut response = self.fetch_proof(request, ExpectedProof { id: None, has_body: true }).await?;
        if response.proof.checkpoint.origin() != origin || response.proof.index != index {
            response.verdict = Err(ProofMismatch::Placement { origin: origin.into(), index }.into());
        }
        Ok(response)
    }

    async fn fetch_proof(&self, request: Request, expected: ExpectedProof) -> Result<ProofResponse> {
        let response = self.transport.fetch(request).await?;
        let proof: Proof = String::from_utf8_lossy(&response.body).parse()?;
        let has_cluster_quorum = response.status == StatusCode::OK;
        let verdict = match self.check_proof(&proof, expected) {
            Ok(_) if !has_cluster_quorum => Err(Error::NoQuorum),
            verdict => verdict,
        };
        Ok(ProofResponse { proof, verdict })
    }

    fn check_proof(&self, proof: &Proof, expected: ExpectedProof) -> Result<ProofVerdict> {
        let Some(policy) = self.policy() else {
            return Ok(ProofVerdict::Unverified);
        };
        match (policy.verify(proof)?.id(), expected.id) {
            (Some(proved), Some(given)) if proved != given => Err(verify::Error::OtherReceipt { proved, given }.into()),
            (None, _) if expected.has_body => Err(ProofMismatch::MissingBody.into()),
            _ => Ok(ProofVerdict::Verified),
        }
    }
}

fn build_entry_path(origin: &str, index: u64) -> String {
    format!("/v1/feeds/{}/entries/{index}", Hash::digest(origin))
}
