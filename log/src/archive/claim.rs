//! Which data directory may write to a bucket. The directory and the bucket each store the same random holder id.

use counterfoil_verify::Hash;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Archive;
use crate::{
    BucketFailure, CorruptionCause, Error, Refusal, Replica, Result, disk::Dir, segment::STUB_EXTENSION,
    segment_object::SEGMENTS_PREFIX,
};

/// The file that binds a data directory to its bucket.
pub const BUCKET_FILE: &str = "bucket.json";
const CLAIM_KEY: &str = "claim.json";
const BINDING_FORMAT: &str = "counterfoil/bucket/v1";
const CLAIM_FORMAT: &str = "counterfoil/claim/v1";

/// The content of [`BUCKET_FILE`].
#[derive(Serialize, Deserialize)]
pub struct BucketBinding {
    pub format: String,
    pub url: String,
    pub holder: Hash,
    /// Whether the claim has been written, and the bucket's earlier content has been recovered.
    pub is_ready: bool,
}

/// The content of [`CLAIM_KEY`].
#[derive(Serialize, Deserialize)]
pub struct BucketClaim {
    format: String,
    cluster: Hash,
    /// The replica's name, for messages. Only `holder` decides who may write.
    replica: String,
    holder: Hash,
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec_pretty(value).expect("plain data")
}

/// Parses the file at `path`, which must have `format`. Returns `None` if `bytes` are malformed.
fn from_json<T: DeserializeOwned>(
    bytes: &[u8],
    format: &str,
    path: impl Into<std::path::PathBuf>,
) -> Result<Option<T>> {
    let json: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
    match json["format"].as_str() {
        Some(other) if other != format => Err(Error::UnsupportedFormat(path.into())),
        _ => Ok(serde_json::from_value(json).ok()),
    }
}

impl BucketBinding {
    pub fn load(local: &Dir) -> Result<Option<Self>> {
        let Some(bytes) = local.read(BUCKET_FILE)? else { return Ok(None) };
        let path = local.path().join(BUCKET_FILE);
        let unreadable = || Error::corrupted(&path, 0, CorruptionCause::UnparsableBinding);
        from_json(&bytes, BINDING_FORMAT, &path)?.ok_or_else(unreadable).map(Some)
    }

    pub fn save(&self, local: &Dir) -> Result<()> {
        local.replace(BUCKET_FILE, &to_json(self))
    }
}

impl Archive {
    fn read_claim(&self) -> Result<Option<BucketClaim>> {
        let Some(bytes) = self.bucket.get(CLAIM_KEY)? else { return Ok(None) };
        from_json(&bytes, CLAIM_FORMAT, format!("{}/{CLAIM_KEY}", self.bucket.url()))
    }

    /// Reads the claim, and starts or ends an outage accordingly. A server without the claim is assumed to be the wrong
    /// server, or one that is not ready yet.
    pub(super) fn require_claim(&self) -> Result<BucketClaim> {
        let missing = || self.bucket.unavailable_error(BucketFailure::MissingClaim);
        let claim = self.read_claim().and_then(|claim| claim.ok_or_else(missing));
        *self.outage.lock() = claim.as_ref().err().cloned();
        claim
    }

    /// Checks that the claim names `holder`. It precedes each write, so that a replaced machine cannot harm its
    /// successor.
    pub(super) fn require_holder(&self, holder: Hash) -> Result<()> {
        let claim = self.require_claim()?;
        if claim.holder != holder {
            return Err(Refusal::BucketTakenOver { url: self.bucket.url().into(), replica: claim.replica }.into());
        }
        Ok(())
    }

    fn has_stubs(&self, replica: &Replica) -> Result<bool> {
        let names =
            replica.store().list_feeds().into_iter().map(|feed| self.local.with_path(feed.directory().path()).list());
        Ok(names.collect::<Result<Vec<_>>>()?.concat().iter().any(|name| name.ends_with(STUB_EXTENSION)))
    }

    /// Binds the data directory to the bucket and writes the claim, unless both are in place. With `recover`, takes
    /// over another directory's claim.
    pub(super) fn claim_bucket(&self, replica: &Replica, recover: bool) -> Result<BucketBinding> {
        let url = self.bucket.url().to_owned();
        let cluster = replica.store().metadata().roster.cluster_id();
        let holder = match BucketBinding::load(&self.local)? {
            Some(binding) if binding.is_ready && binding.url == url && !recover => return Ok(binding),
            Some(binding) if binding.is_ready && binding.url != url && self.has_stubs(replica)? => {
                if self.read_claim()?.is_none_or(|claim| claim.holder != binding.holder) {
                    return Err(Refusal::BucketNotCopied { bound_url: binding.url, url }.into());
                }
                let binding = BucketBinding { url, ..binding };
                return binding.save(&self.local).map(|()| binding);
            }
            earlier => earlier.map_or_else(|| replica.generate_random_hash(), |binding| binding.holder),
        };
        match self.read_claim()? {
            Some(claim) if claim.cluster != cluster => return Err(Refusal::ForeignBucket { url }.into()),
            Some(claim) if claim.holder != holder && !recover => {
                return Err(Refusal::BucketClaimed { url, replica: claim.replica }.into());
            }
            Some(_) => {}
            None => {
                let has_segments = !self.bucket.list(SEGMENTS_PREFIX)?.is_empty();
                if recover && !has_segments {
                    return Err(Refusal::NothingToRecover { url }.into());
                }
                if !recover && has_segments {
                    return Err(Refusal::UnclaimedSegments { url }.into());
                }
            }
        }
        let binding = BucketBinding { format: BINDING_FORMAT.into(), url, holder, is_ready: false };
        binding.save(&self.local)?;
        let claim =
            BucketClaim { format: CLAIM_FORMAT.into(), cluster, replica: replica.public_key().name().into(), holder };
        self.bucket.put(CLAIM_KEY, to_json(&claim).into()).map(|()| binding)
    }
}
