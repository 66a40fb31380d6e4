//! A replica: a store, the keys that make it a member, and the one feed that it writes.

#[cfg(test)]
mod format_level_tests;
#[cfg(test)]
mod golden;
mod identity;
mod membership;
mod relog;
mod writer;

use std::{any::Any, sync::Arc};

use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    leaf::Time,
    note::Signature,
    record::{Record, Role},
    roster::{Member, Roster},
    token::AccessScope,
};
use identity::Identity;
pub(crate) use identity::SETTINGS_FILE;
pub use membership::Invitation;
use parking_lot::{Mutex, RwLock};
use rand::{RngExt, SeedableRng, rngs::StdRng};
pub use writer::{AppendResult, Submission, ValidatedReceipt};
use zeroize::Zeroizing;

use crate::{
    CosignedHead, Feed, Result, SignedHead, Store, StoreLimits,
    disk::Dir,
    metadata,
    metadata::{Token, TokenEntry},
};

/// The trust policy that the replica exports at its first start.
pub const POLICY_FILE: &str = "trust.policy";
/// The secret of the operator's token.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// Holds the last checkpoint cosigned for each log outside the cluster.
pub const WITNESSED_DIRECTORY: &str = "witnessed";
/// The first owner's private key, on the replica that founded the cluster.
pub const OWNER_KEY_FILE: &str = "owner.key";

/// A replica's configuration, clock and randomness. A simulation supplies its own.
#[derive(Clone)]
pub struct ReplicaOptions {
    /// The replica's name, if this start founds a cluster.
    pub name: String,
    pub limits: StoreLimits,
    /// Discard entries that corruption has made unreadable.
    pub accept_loss: bool,
    /// The source of the times in leaves, records and cosignatures.
    pub clock: Arc<dyn Fn() -> Time + Send + Sync>,
    /// Seeds every key, token and salt.
    pub seed: Zeroizing<[u8; 32]>,
    /// The format level that the replica logs. Tests lower it to simulate a replica that has not been upgraded.
    pub format_level: u32,
}

impl ReplicaOptions {
    /// The default options with `clock` and a random seed.
    pub fn new(clock: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self {
            name: "replica-1".into(),
            limits: StoreLimits::default(),
            accept_loss: false,
            clock: Arc::new(clock),
            seed: Zeroizing::new(rand::random()),
            format_level: metadata::CURRENT_FORMAT_LEVEL,
        }
    }
}

/// A member of a cluster: its [`Store`], its keys, and the one feed that it writes.
pub struct Replica {
    store: Store,
    directory: Dir,
    clock: Arc<dyn Fn() -> Time + Send + Sync>,
    pub(crate) accepts_loss: bool,
    format_level: u32,
    // Locks are taken in the order of these fields.
    writer: Mutex<writer::WriterState>,
    identity: RwLock<Identity>,
    random: Mutex<StdRng>,
    _lock: Box<dyn Any + Send + Sync>,
}

impl Replica {
    /// Opens and locks a data directory, founding a cluster there if it holds no replica. Nothing is written to a feed
    /// yet.
    pub fn open(directory: Dir, options: ReplicaOptions) -> Result<Self> {
        directory.create()?;
        let lock = directory.lock()?;
        let mut random = StdRng::from_seed(*options.seed);
        directory.remove_staged_files()?;
        let mut identity = match Identity::load(&directory)? {
            Some(identity) => identity,
            None => Identity::bootstrap_cluster(&directory, &options.name, (options.clock)(), &mut random)?,
        };
        let mut roster = Roster::new(identity.settings.cluster);
        roster.extend(identity.settings.records.iter().cloned());
        let feed_key = identity.settings.feed_nonce.map(|nonce| identity.derive_feed_key(&nonce)).transpose()?;
        let store = Store::open(&directory, options.limits, roster, feed_key.as_ref())?;
        let feed = feed_key.and_then(|key| Some((store.list_branches(key.verifier().name()).first()?.clone(), key)));
        if options.accept_loss {
            // The truncated feed will look intact, so a later start would continue it, and so fork it.
            if feed.as_ref().is_some_and(|(feed, _)| feed.data_loss().is_some()) {
                identity.update_settings(&directory, |settings| settings.feed_nonce = None)?;
            }
            store.list_feeds().iter().try_for_each(|feed| feed.accept_loss())?;
        }
        Ok(Self {
            store,
            directory,
            clock: options.clock,
            accepts_loss: options.accept_loss,
            format_level: options.format_level,
            writer: Mutex::new(writer::WriterState::new(feed)),
            identity: RwLock::new(identity),
            random: Mutex::new(random),
            _lock: lock,
        })
    }

    /// Whether `directory` already holds a replica.
    pub fn exists(directory: &Dir) -> Result<bool> {
        Ok(Identity::load(directory)?.is_some())
    }

    /// Copies a replica's settings without its feed nonce, so that the copy writes a new feed.
    pub(crate) fn copy_settings_without_feed(source: &Dir, destination: &Dir) -> Result<()> {
        let Some(mut identity) = Identity::load(source)? else { return Ok(()) };
        identity.update_settings(destination, |settings| settings.feed_nonce = None)
    }

    /// Starts writing. Call it once peers have had the chance to report that they hold more of this replica's feed.
    ///
    /// Logs `url` and the format level if they changed, and creates the admin token and policy files if they are
    /// missing.
    pub fn start(&self, url: Option<&str>) -> Result<()> {
        self.announce_address(url)?;
        if self.directory.read(ADMIN_TOKEN_FILE)?.is_none() {
            let secret = if self.get_role() == Some(Role::Mirror) {
                // A mirror has no feed in which to log a token, so its token is valid only locally.
                let secret = self.generate_secret();
                self.identity.write().update_settings(&self.directory, |settings| {
                    settings.local_token_hash = Some(Hash::digest(&*secret))
                })?;
                secret
            } else {
                let secret = self.generate_secret();
                self.log_token("admin", "admin", vec![AccessScope::Admin], &secret, true)?;
                secret
            };
            self.directory.replace(ADMIN_TOKEN_FILE, Zeroizing::new(format!("{}\n", *secret)).as_bytes())?;
        }
        if self.directory.read(POLICY_FILE)?.is_none() {
            self.directory.replace(POLICY_FILE, self.store.metadata().roster.policy().to_string().as_bytes())?;
        }
        Ok(())
    }

    /// The feeds that the replica holds.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The replica's data directory.
    pub fn directory(&self) -> &Dir {
        &self.directory
    }

    /// The time by the replica's clock.
    pub fn now(&self) -> Time {
        (self.clock)()
    }

    /// 32 bytes from the replica's seeded generator.
    pub fn generate_random_hash(&self) -> Hash {
        Hash(self.random.lock().random())
    }

    /// The key that authenticates this replica to its peers.
    pub fn signing_key(&self) -> SigningKey {
        self.identity.read().replica_key.clone()
    }

    /// The replica key, which identifies it in the roster.
    pub fn public_key(&self) -> VerifierKey {
        self.identity.read().replica_key.verifier().clone()
    }

    /// The key that verifies this replica's cosignatures.
    pub fn witness_key(&self) -> VerifierKey {
        self.identity.read().witness_key.cosignature_verifier()
    }

    /// The key with which this replica witnesses logs outside its cluster. It is not the one that cosigns feeds,
    /// which also promises to hold the entries.
    pub fn derive_external_witness_key(&self) -> Result<SigningKey> {
        self.identity.read().derive_external_witness_key()
    }

    /// This replica's entry in the roster, whatever its status.
    pub fn get_member(&self) -> Option<Member> {
        self.store.metadata().roster.get_member(self.public_key().public_bytes()).cloned()
    }

    /// This replica's role, unless it is no longer an active member.
    pub fn get_role(&self) -> Option<Role> {
        let metadata = self.store.metadata();
        let key = self.public_key();
        metadata.roster.get_member(key.public_bytes()).filter(|member| member.is_active()).map(|member| member.role)
    }

    /// The records that show a peer that this replica is a member.
    pub fn get_credentials(&self) -> Vec<Record> {
        self.store.metadata().roster.get_credentials(&self.public_key())
    }

    /// The addresses that were known when this replica joined.
    pub fn seed_urls(&self) -> Vec<String> {
        self.identity.read().settings.seed_urls.clone()
    }

    /// Cosigns a head that `feed` holds durably, and stores the cosignature. The caller decides whether it should be
    /// cosigned.
    pub fn cosign_head(&self, feed: &Feed, signed: SignedHead) -> Result<CosignedHead> {
        let cosigned = CosignedHead {
            signed_head: signed,
            cosignatures: vec![self.cosign_text(&signed.head.to_checkpoint_text(feed.origin()))],
        };
        self.store.store_cosigned_head(feed.origin(), &cosigned)?;
        Ok(cosigned)
    }

    /// Cosigns the `text` of a note with the witness key.
    pub fn cosign_text(&self, text: &str) -> Signature {
        self.identity.read().witness_key.cosign(text, self.now().as_seconds().max(1))
    }

    fn generate_secret(&self) -> Zeroizing<String> {
        Token::format_secret(&self.generate_random_hash())
    }

    /// Logs the hash of a new token's `secret`, with `issuer` as the writer. See [`Token::format_secret`].
    pub fn issue_token(&self, issuer: &str, name: &str, scopes: Vec<AccessScope>, secret: &str) -> Result<()> {
        self.log_token(issuer, name, scopes, secret, false)
    }

    fn log_token(
        &self,
        issuer: &str,
        name: &str,
        scopes: Vec<AccessScope>,
        secret: &str,
        is_replica_bound: bool,
    ) -> Result<()> {
        counterfoil_verify::leaf::validate_name(name)?;
        let token = Token { name: name.into(), scopes, sha256: Hash::digest(secret), is_replica_bound };
        self.log_entry(metadata::TOKEN_KIND, issuer, &TokenEntry::Issue(token))?;
        Ok(())
    }

    /// Revokes every token whose name or id is `name`, with `revoker` as the writer, and returns how many there were.
    pub fn revoke_tokens(&self, revoker: &str, name: &str) -> Result<usize> {
        let metadata = self.store.metadata();
        let sha256: Vec<_> = metadata
            .tokens()
            .map(|active| &active.token)
            .filter(|token| &*token.name == name || token.id() == name)
            .map(|token| token.sha256)
            .collect();
        let count = sha256.len();
        if count > 0 {
            self.log_entry(metadata::TOKEN_KIND, revoker, &TokenEntry::Revoke { sha256 })?;
        }
        Ok(count)
    }

    /// The token with this `secret`, if this replica accepts it.
    pub fn authenticate_token(&self, secret: &[u8]) -> Option<Arc<Token>> {
        let sha256 = Hash::digest(secret);
        let metadata = self.store.metadata();
        if let Some(token) = metadata.get_token(&sha256) {
            return Some(token.clone());
        }
        // A retired replica still accepts its own operator's token.
        if let Some((origin, token)) = metadata.find_replica_bound_token(&sha256)
            && self.get_role().is_none()
            && self.list_own_feeds().iter().any(|feed| feed.origin() == origin)
        {
            return Some(token.clone());
        }
        let is_mirror_token = self.identity.read().settings.local_token_hash == Some(sha256);
        is_mirror_token.then(|| {
            Token { name: "admin".into(), scopes: vec![AccessScope::Read], sha256, is_replica_bound: true }.into()
        })
    }
}
