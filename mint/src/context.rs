//! The resources that all shards of one replica share.

use std::sync::Arc;

use counterfoil_log::{Replica, Store};
use counterfoil_verify::{roster::EpochFeed, shard::AppliedExtent};

use crate::{
    error::ServiceError,
    keys::{KeyStore, Pkcs11Config},
    peer::network::PeerNetwork,
    storage::{
        etcd::{EtcdClient, EtcdConfig},
        state_store::{STATE_DIRECTORY, ShardStateStore},
    },
};

/// A boot id appears in JSON, whose readers may keep only this many bits of an integer.
const BOOT_ID_BITS: u32 = 53;

/// What members, leaders and ceremony coordinators need from their replica.
pub struct ShardContext {
    pub replica: Arc<Replica>,
    /// Distinguishes this process from any other that has, or had, the same keys.
    pub boot_id: u64,
    pub network: PeerNetwork,
    pub state_store: ShardStateStore,
    pub key_store: Arc<KeyStore>,
    pub etcd: Option<Arc<EtcdClient>>,
    on_append: Box<dyn Fn() + Send + Sync>,
}

impl ShardContext {
    /// `on_append` is called whenever a shard has added entries to the replica's own feed.
    pub fn new(
        replica: Arc<Replica>,
        etcd_config: Option<&EtcdConfig>,
        pkcs11_config: Option<Pkcs11Config>,
        on_append: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, ServiceError> {
        Ok(Self {
            boot_id: rand::random::<u64>() >> (u64::BITS - BOOT_ID_BITS),
            network: PeerNetwork::new(replica.clone()),
            state_store: ShardStateStore::new(replica.directory().path().join(STATE_DIRECTORY)),
            key_store: Arc::new(KeyStore::new(replica.directory().clone(), pkcs11_config)),
            etcd: etcd_config.map(EtcdClient::new).transpose()?.map(Arc::new),
            on_append: Box::new(on_append),
            replica,
        })
    }

    /// Returns the replica's feeds.
    pub fn store(&self) -> &Store {
        self.replica.store()
    }

    /// Tells gossip that the replica's own feed has grown.
    pub fn notify_append(&self) {
        (self.on_append)();
    }

    /// Returns the current epoch of `shard`, if its feed may grow.
    pub fn get_current_epoch(&self, shard: &str) -> Result<EpochFeed, ServiceError> {
        let metadata = self.store().metadata();
        let tip = metadata.roster.shards().get(shard).and_then(|shard| shard.tips().first());
        let epoch_feed = tip
            .and_then(|tip| metadata.roster.get_epoch_feed_by_record(&tip.id()))
            .ok_or_else(|| ServiceError::ShardNotFound { shard: shard.into() })?;
        self.check_feed_writable(epoch_feed.key.name())?;
        Ok(epoch_feed.clone())
    }

    /// Checks that the epoch feed `origin` may grow: its epoch is current, uncontested and effective, and the feed has
    /// not forked.
    pub fn check_feed_writable(&self, origin: &str) -> Result<(), ServiceError> {
        let metadata = self.store().metadata();
        let roster = &metadata.roster;
        let is_current = matches!(roster.get_applied_extent(origin), Some(AppliedExtent::All));
        let Some(epoch_feed) = roster.get_epoch_feed(origin).filter(|_| is_current) else {
            return Err(ServiceError::EpochEnded { origin: origin.into() });
        };
        let shard = &epoch_feed.epoch().shard;
        if roster.shards()[shard].current_record().is_none() {
            return Err(ServiceError::Contested { shard: shard.clone() });
        }
        if !epoch_feed.is_effective {
            return Err(ServiceError::RecordNotEffective { shard: shard.clone() });
        }
        if self.store().is_forked(origin) {
            return Err(ServiceError::Forked { shard: shard.clone() });
        }
        Ok(())
    }
}
