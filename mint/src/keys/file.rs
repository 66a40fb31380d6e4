//! Keys in the replica's data directory. A file's name is derived from its public key, which is given in base64.

#[cfg(test)]
mod golden;

use counterfoil_log::disk::{Access, Dir};
use counterfoil_verify::{Hash, SigningKey, text};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::backend::{BackendKey, ED25519_ID_PREFIX, HMAC_ID_PREFIX, KeyUsage, get_key_id_suffix};
use crate::error::{KeyError, ServiceError};

const FILE_NAME_PREFIX: &str = "signer-";
/// Any member of the cluster can request a new key, so the number of files is bounded.
const MAX_KEY_FILES: usize = 4096;

/// The key files and FROST share files of a data directory. Every method but `new` may block.
pub struct KeyFiles {
    directory: Dir,
}

/// A key that was read from a file.
pub struct FileKey {
    key: SigningKey,
    usage: KeyUsage,
    id: String,
}

impl KeyFiles {
    pub fn new(directory: Dir) -> Self {
        Self { directory }
    }

    pub fn has_file(&self, public_key: &str) -> bool {
        self.directory.open(&format_file_name(public_key), Access::Read).is_ok()
    }

    pub(super) fn read_file(&self, public_key: &str) -> Result<Zeroizing<Vec<u8>>, ServiceError> {
        let file_name = format_file_name(public_key);
        let contents = self.directory.read(&file_name)?.ok_or(KeyError::FileMissing { file_name })?;
        Ok(Zeroizing::new(contents))
    }

    pub(super) fn write_file(&self, public_key: &str, contents: &[u8]) -> Result<(), ServiceError> {
        let file_count = self.directory.list()?.iter().filter(|name| name.starts_with(FILE_NAME_PREFIX)).count();
        if file_count >= MAX_KEY_FILES {
            return Err(KeyError::TooManyFiles { limit: MAX_KEY_FILES }.into());
        }
        Ok(self.directory.replace(&format_file_name(public_key), contents)?)
    }

    /// Reads the key `key_id` of `shard`, or creates a new key if there is no `key_id`.
    pub(super) fn open_key(&self, shard: &str, usage: KeyUsage, key_id: Option<&str>) -> Result<FileKey, ServiceError> {
        let key = match key_id.and_then(get_key_id_suffix) {
            Some(public_key) => self.read_key(shard, public_key)?,
            None => self.create_key(shard)?,
        };
        let id_prefix = match usage {
            KeyUsage::Signature => ED25519_ID_PREFIX,
            KeyUsage::Mac => HMAC_ID_PREFIX,
        };
        let id = format!("{id_prefix}{}", encode_public_key(&key));
        Ok(FileKey { key, usage, id })
    }

    /// Returns the private key of `public_key` as text, if it belongs to `shard`. A FROST share is never exported.
    pub fn export_key(&self, shard: &str, public_key: &str) -> Result<Zeroizing<String>, ServiceError> {
        Ok(self.read_key(shard, public_key)?.to_secret_text())
    }

    /// Stores a private key that a peer exported, if it is that of `public_key`.
    pub fn import_key(&self, public_key: &str, secret_text: &str) -> Result<(), ServiceError> {
        if encode_public_key(&SigningKey::from_secret_text(secret_text)?) != public_key {
            return Err(KeyError::WrongKeyFromPeer { public_key: public_key.into() }.into());
        }
        self.write_file(public_key, secret_text.as_bytes())
    }

    fn read_key(&self, shard: &str, public_key: &str) -> Result<SigningKey, ServiceError> {
        let contents = self.read_file(public_key)?;
        match SigningKey::from_secret_text(str::from_utf8(&contents).unwrap_or_default()) {
            Ok(key) if key.verifier().name() == format_key_name(shard) => Ok(key),
            _ => Err(KeyError::NotShardKey { file_name: format_file_name(public_key), shard: shard.into() }.into()),
        }
    }

    fn create_key(&self, shard: &str) -> Result<SigningKey, ServiceError> {
        let key = SigningKey::from_seed(&format_key_name(shard), &Zeroizing::new(rand::random()))?;
        self.write_file(&encode_public_key(&key), key.to_secret_text().as_bytes())?;
        Ok(key)
    }
}

impl BackendKey for FileKey {
    fn id(&self) -> &str {
        &self.id
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        match self.usage {
            KeyUsage::Signature => Ok(self.key.sign_bytes(message).into()),
            KeyUsage::Mac => {
                let mac = Hmac::<Sha256>::new_from_slice(self.key.seed()).expect("HMAC accepts a key of any length");
                Ok(mac.chain_update(message).finalize().into_bytes().to_vec())
            }
        }
    }
}

pub(super) fn format_file_name(public_key: &str) -> String {
    format!("{FILE_NAME_PREFIX}{:.32}.key", Hash::digest(public_key))
}

/// A key's name includes its shard, so that the key is never exported to another shard's minter.
fn format_key_name(shard: &str) -> String {
    format!("shard:{shard}")
}

fn encode_public_key(key: &SigningKey) -> String {
    text::encode_base64(key.verifier().public_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_exported_only_for_its_shard_and_imported_only_as_requested() {
        let directory = tempfile::tempdir().unwrap();
        let files = KeyFiles::new(Dir::local(directory.path()));
        let public_key = encode_public_key(&files.create_key("main").unwrap());

        let for_other_shard = files.export_key("other", &public_key);
        assert!(matches!(for_other_shard, Err(ServiceError::Key(KeyError::NotShardKey { .. }))));

        let secret_text = files.export_key("main", &public_key).unwrap();
        let as_other_key = files.import_key("b3RoZXI=", &secret_text);
        assert!(matches!(as_other_key, Err(ServiceError::Key(KeyError::WrongKeyFromPeer { .. }))));
        assert!(!files.has_file("b3RoZXI="));
    }
}
