//! What can be audited, and how a URL or a path is recognized as one.

use std::path::{Path, PathBuf};

use counterfoil_client::{ErrorKind, blocking::Client};
use counterfoil_log::{
    archive,
    audit::{AuditReport, audit_directory},
    bucket::{Bucket, S3_SCHEME},
};
use counterfoil_verify::Policy;

use crate::{
    ClaimedResult, CompletenessOptions, Error, Progress, ProgressCallback, Result, TileStore,
    completeness::check_completeness,
    replay::replay_feeds,
    tiles::{CHECKPOINT_FILE, audit_tiles},
};

/// The subdirectory by which a replica's data directory is recognized.
const FEEDS_DIRECTORY: &str = "feeds";

/// Something that can be audited.
pub enum Source {
    /// A running replica: the one at [`Client::url`]. An audit does not fail over.
    Replica(Client),
    /// A replica's data directory, which is only read. The replica may be running.
    DataDirectory(PathBuf),
    /// One log in the C2SP tlog-tiles layout, which need not be Counterfoil's.
    Tiles(TileStore),
}

/// Whether a client that [`Source::open`] asks for may carry the caller's token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Credentials {
    /// The client must have no token, because the URL may belong to a third party's log.
    Anonymous,
    /// The URL is a replica's, so the client should have the token.
    Token,
}

impl Source {
    /// Determines what `location` is: an HTTP or HTTPS URL, an `s3://` URL, or a directory.
    ///
    /// `create_client` must return a client for `location`. It is called only for an HTTP or HTTPS URL.
    pub fn open<E: From<Error>>(
        location: &str,
        create_client: impl Fn(Credentials) -> Result<Client, E>,
    ) -> Result<Self, E> {
        if location.starts_with(S3_SCHEME) {
            return Ok(Self::open_bucket(location)?);
        }
        if location.contains("://") {
            return Self::open_url(create_client);
        }
        Ok(Self::open_directory(Path::new(location))?)
    }

    fn open_bucket(url: &str) -> Result<Self> {
        let bucket = Bucket::open(url)?;
        if bucket.get(CHECKPOINT_FILE)?.is_none() {
            return Err(Error::MissingBucketCheckpoint { url: bucket.url().into() });
        }
        Ok(Self::Tiles(TileStore::Bucket(Box::new(bucket))))
    }

    fn open_url<E: From<Error>>(create_client: impl Fn(Credentials) -> Result<Client, E>) -> Result<Self, E> {
        let anonymous = create_client(Credentials::Anonymous)?;
        match anonymous.get_file(CHECKPOINT_FILE) {
            Ok(Some(_)) => Ok(Self::Tiles(TileStore::Http(anonymous))),
            Ok(None) => match anonymous.get_openapi_document() {
                Ok(_) => Ok(Self::Replica(create_client(Credentials::Token)?)),
                Err(_) => Err(Error::UnknownServer { url: anonymous.url().into() }.into()),
            },
            Err(error) if error.kind() == ErrorKind::Refused && anonymous.is_feed_url() => {
                Ok(Self::Tiles(TileStore::Http(create_client(Credentials::Token)?)))
            }
            Err(error) => Err(Error::from(error).into()),
        }
    }

    fn open_directory(path: &Path) -> Result<Self> {
        if path.join(CHECKPOINT_FILE).is_file() {
            return Ok(Self::Tiles(TileStore::Directory(path.into())));
        }
        if path.join(FEEDS_DIRECTORY).is_dir() {
            return Ok(Self::DataDirectory(path.into()));
        }
        Err(Error::UnknownDirectory { path: path.into() })
    }

    /// Hashes every entry, and verifies the resulting heads under `policy`.
    pub fn audit(&self, policy: &Policy, on_progress: ProgressCallback) -> Result<AuditReport> {
        match self {
            Self::Replica(client) => {
                Ok(replay_feeds(&client.pin_replica(), policy, &[], on_progress, |_, _| {})?.report)
            }
            Self::DataDirectory(path) => {
                let directory = archive::open_read_only(path)?;
                Ok(audit_directory(&directory, policy, |increment, total| on_progress(Progress { increment, total }))?)
            }
            Self::Tiles(store) => audit_tiles(store, policy, on_progress),
        }
    }

    /// Audits a replica, and checks that `claim` has every match of its query and nothing else.
    ///
    /// If it does, [`AuditReport::confirmed`] is set. Any other source fails with [`Error::ReplicaRequired`].
    pub fn check_completeness(
        &self,
        policy: &Policy,
        claim: &ClaimedResult,
        options: CompletenessOptions,
        on_progress: ProgressCallback,
    ) -> Result<AuditReport> {
        check_completeness(&self.require_replica()?.pin_replica(), policy, claim, options, on_progress)
    }

    /// Returns the client of a running replica, or fails with [`Error::ReplicaRequired`].
    pub fn require_replica(&self) -> Result<&Client> {
        match self {
            Self::Replica(client) => Ok(client),
            Self::DataDirectory(_) | Self::Tiles(_) => Err(Error::ReplicaRequired),
        }
    }
}
