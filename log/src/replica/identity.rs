//! A replica's keys and settings: everything that it stores outside the feeds.

use std::path::Path;

use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    leaf::{self, Time},
    record::{Change, OwnerCommand, Record, ReplicaKeys, Role, derive_feed_origin},
};
use hkdf::Hkdf;
use rand::{RngExt, rngs::StdRng};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::OWNER_KEY_FILE;
use crate::{CorruptionCause, Error, Result, disk::Dir, store::FEEDS_DIRECTORY};

pub const SETTINGS_FILE: &str = "replica.json";
const FORMAT: &str = "counterfoil/replica/v1";
pub const REPLICA_KEY_FILE: &str = "replica.key";
pub const WITNESS_KEY_FILE: &str = "witness.key";

/// The content of [`SETTINGS_FILE`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReplicaSettings {
    format: String,
    /// The id of the cluster's first owner record.
    pub cluster: Hash,
    /// Enough of the roster to reach peers, even if the feeds are lost.
    pub records: Vec<Record>,
    #[serde(rename = "seeds")]
    pub seed_urls: Vec<String>,
    /// The nonce of the feed being written.
    #[serde(rename = "feed")]
    pub feed_nonce: Option<Hash>,
    /// A feed of the replica's previous key, whose receipts past the kept head are still to be logged again.
    #[serde(rename = "unkept")]
    pub pending_relog_origin: Option<String>,
    /// The hash of a mirror's own token.
    #[serde(rename = "local_token")]
    pub local_token_hash: Option<Hash>,
}

impl ReplicaSettings {
    /// Durably writes the settings, and returns them as written.
    pub fn save(mut self, directory: &Dir) -> Result<Self> {
        self.format = FORMAT.into();
        directory.replace(SETTINGS_FILE, &serde_json::to_vec_pretty(&self).expect("settings are plain data"))?;
        Ok(self)
    }
}

/// A replica's settings and private keys.
pub struct Identity {
    pub settings: ReplicaSettings,
    pub replica_key: SigningKey,
    pub witness_key: SigningKey,
}

/// Reads the private key in `file_name`, or returns `None` if the file is missing.
pub fn read_key(directory: &Dir, file_name: &str) -> Result<Option<SigningKey>> {
    let Some(bytes) = directory.read(file_name)?.map(Zeroizing::new) else { return Ok(None) };
    let key = SigningKey::from_secret_text(str::from_utf8(&bytes).unwrap_or_default());
    key.map(Some).map_err(|cause| build_parse_error(&directory.path().join(file_name), cause))
}

/// The key in `file_name`, which is generated first unless the file holds a key called `name`.
pub fn ensure_key(directory: &Dir, file_name: &str, name: &str, random: &mut StdRng) -> Result<SigningKey> {
    if let Some(key) = read_key(directory, file_name)?.filter(|key| key.verifier().name() == name) {
        return Ok(key);
    }
    let key = SigningKey::from_seed(name, &Zeroizing::new(random.random()))?;
    directory.replace(file_name, key.to_secret_text().as_bytes())?;
    Ok(key)
}

pub fn format_witness_name(replica: &str) -> String {
    format!("counterfoil/{replica}/witness")
}

pub fn to_public_keys(replica: &SigningKey, witness: &SigningKey) -> ReplicaKeys {
    ReplicaKeys { replica: replica.verifier().clone(), witness: witness.cosignature_verifier() }
}

/// Returns the replica key and the witness key of a replica that has not started yet, generating them if necessary.
pub fn ensure_initial_keys(directory: &Dir, name: &str, random: &mut StdRng) -> Result<(SigningKey, SigningKey)> {
    leaf::validate_name(name)?;
    if !directory.child(FEEDS_DIRECTORY).list()?.is_empty() {
        return Err(Error::corrupted(&directory.path().join(SETTINGS_FILE), 0, CorruptionCause::MissingSettings));
    }
    // Keys left by an interrupted start are used again, and must be durable before the settings name them.
    directory.sync()?;
    Ok((
        ensure_key(directory, REPLICA_KEY_FILE, name, random)?,
        ensure_key(directory, WITNESS_KEY_FILE, &format_witness_name(name), random)?,
    ))
}

fn build_parse_error(path: &Path, cause: impl ToString) -> Error {
    Error::corrupted(path, 0, CorruptionCause::Unparsable { detail: cause.to_string() })
}

fn derive_seed(parent_key: &SigningKey, purpose: &[u8], nonce: &[u8]) -> Zeroizing<[u8; 32]> {
    let mut seed = Zeroizing::new([0; 32]);
    Hkdf::<Sha256>::new(Some(nonce), parent_key.seed())
        .expand(purpose, &mut *seed)
        .expect("32 bytes is a valid length");
    seed
}

impl Identity {
    /// Loads the identity in `directory`, or returns `None` if it has no settings file.
    pub fn load(directory: &Dir) -> Result<Option<Self>> {
        let Some(bytes) = directory.read(SETTINGS_FILE)? else { return Ok(None) };
        let path = directory.path().join(SETTINGS_FILE);
        let json: serde_json::Value =
            serde_json::from_slice(&bytes).map_err(|cause| build_parse_error(&path, cause))?;
        if json["format"] != FORMAT {
            return Err(Error::UnsupportedFormat(path));
        }
        let read_required_key = |file_name| {
            read_key(directory, file_name)?
                .ok_or_else(|| Error::corrupted(&directory.path().join(file_name), 0, CorruptionCause::MissingFile))
        };
        let settings = serde_json::from_value(json).map_err(|cause| build_parse_error(&path, cause))?;
        Ok(Some(Self {
            settings,
            replica_key: read_required_key(REPLICA_KEY_FILE)?,
            witness_key: read_required_key(WITNESS_KEY_FILE)?,
        }))
    }

    /// Founds a cluster with one owner and this replica. The settings are written last, so a crash leaves no cluster.
    pub fn bootstrap_cluster(directory: &Dir, name: &str, now: Time, random: &mut StdRng) -> Result<Self> {
        let (replica, witness) = ensure_initial_keys(directory, name, random)?;
        let owner = match read_key(directory, OWNER_KEY_FILE)? {
            Some(existing_key) => existing_key,
            None => ensure_key(directory, OWNER_KEY_FILE, "owner", random)?,
        };
        let owners = Change::Owners {
            previous: vec![],
            owners: vec![owner.verifier().clone()],
            recovery: None,
            retained_commands: vec![],
        };
        let owner_record = Record::new(now, owners).signed_with(&owner);
        let command =
            OwnerCommand::Admit { keys: to_public_keys(&replica, &witness), role: Role::Witness, replaces: None };
        let admission =
            Record::new(now, Change::Command { owner_record: owner_record.id(), command }).signed_with(&owner);
        let settings = ReplicaSettings {
            cluster: owner_record.id(),
            records: vec![owner_record, admission],
            ..ReplicaSettings::default()
        };
        Ok(Self { settings: settings.save(directory)?, replica_key: replica, witness_key: witness })
    }

    /// Applies `change` to the settings, which change in memory only after they are durable.
    pub fn update_settings(&mut self, directory: &Dir, change: impl FnOnce(&mut ReplicaSettings)) -> Result<()> {
        let mut settings = self.settings.clone();
        change(&mut settings);
        self.settings = settings.save(directory)?;
        Ok(())
    }

    /// The key of the feed with `nonce`. It is derived, so that opening a feed creates no new secret to back up.
    pub fn derive_feed_key(&self, nonce: &Hash) -> Result<SigningKey> {
        let seed = derive_seed(&self.replica_key, b"counterfoil/feed-key/v1", &nonce.0);
        let unnamed: VerifierKey = SigningKey::from_seed("feed", &seed)?.verifier().clone();
        Ok(SigningKey::from_seed(&derive_feed_origin(self.replica_key.verifier(), unnamed.public_bytes()), &seed)?)
    }

    pub fn derive_external_witness_key(&self) -> Result<SigningKey> {
        let name = format!("counterfoil/{}/outside-witness", self.replica_key.verifier().name());
        Ok(SigningKey::from_seed(&name, &derive_seed(&self.witness_key, b"counterfoil/outside-witness-key/v1", &[]))?)
    }
}
