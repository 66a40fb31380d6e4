//! The configuration of a replica.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use counterfoil_log::{Invitation, ReplicaOptions};
use counterfoil_mint::ShardServiceConfig;
use counterfoil_verify::Policy;
use zeroize::Zeroizing;

/// The settings that [`Server::start`](crate::Server::start) takes.
pub struct Config {
    /// The directory that holds the replica's keys and feeds.
    pub data_directory: PathBuf,
    /// The address on which clients and peers connect.
    pub listen_address: SocketAddr,
    /// The URL that peers use, if it differs from the one derived from `listen_address`.
    pub advertised_url: Option<String>,
    /// How clients' connections are encrypted.
    pub tls_mode: TlsMode,
    /// Whether checkpoints and tiles are served without a token.
    pub public_feeds: bool,
    /// The logs outside the cluster that this replica witnesses.
    pub witness_logs: Option<Policy>,
    /// The delay between rounds of the scrub.
    pub scrub_interval: Duration,
    /// The invite with which to join a cluster, if `data_directory` holds no replica yet.
    pub invitation: Option<Invitation>,
    /// The buckets for segments and published tiles.
    pub storage: StorageConfig,
    /// The options with which the replica is opened.
    pub replica_options: ReplicaOptions,
    /// The fences and key stores that shards may use besides `data_directory`.
    pub mint: ShardServiceConfig,
}

impl Config {
    /// Returns the default configuration, which listens on a free loopback port.
    pub fn new(data_directory: impl Into<PathBuf>) -> Self {
        Self {
            data_directory: data_directory.into(),
            listen_address: (Ipv4Addr::LOCALHOST, 0).into(),
            advertised_url: None,
            tls_mode: TlsMode::Automatic,
            public_feeds: false,
            witness_logs: None,
            scrub_interval: Duration::from_hours(1),
            invitation: None,
            storage: StorageConfig::default(),
            replica_options: ReplicaOptions::new(counterfoil_api::now),
            mint: ShardServiceConfig::default(),
        }
    }
}

/// How clients' connections are encrypted. Peer links have their own encryption in every mode.
#[derive(Clone)]
pub enum TlsMode {
    /// Plain HTTP on a loopback address, and a generated certificate on any other.
    Automatic,
    /// A generated certificate on every address.
    Generated,
    /// The operator's certificate chain and private key, both in PEM.
    Provided { certificate: String, key: Zeroizing<String> },
    /// Plain HTTP on every address, because a reverse proxy terminates TLS.
    BehindProxy,
}

/// The object storage that a replica uses.
#[derive(Clone)]
pub struct StorageConfig {
    /// The URL of the bucket that receives sealed segments. It is saved in the data directory for later starts.
    pub bucket: Option<String>,
    /// Whether to take over `bucket` from a lost data directory, and import its segments.
    pub recover: bool,
    /// The size of the cache for segments that are read from `bucket`.
    pub cache_bytes: u64,
    /// A segment that has held entries for this long is sealed, so that it can be uploaded.
    pub upload_delay: Duration,
    /// The bucket or directory that receives checkpoints and tiles.
    pub publish_target: Option<String>,
    /// The delay between publications to `publish_target`.
    pub publish_interval: Duration,
}

impl Default for StorageConfig {
    fn default() -> Self {
        Self {
            bucket: None,
            recover: false,
            cache_bytes: 1 << 30,
            upload_delay: Duration::from_hours(1),
            publish_target: None,
            publish_interval: Duration::from_secs(10),
        }
    }
}
