//! Opens keys in every backend, caches them, and bounds the calls that are inside each backend.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use counterfoil_log::disk::Dir;
use counterfoil_shard::signer::KeyBackend;
use counterfoil_verify::{VerifierKey, shard::Custody, text};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Semaphore, oneshot};

use super::{
    backend::{BackendKey, ED25519_ID_PREFIX, KeyUsage, create_shard_verifier, format_key_id},
    dkg::DkgSessions,
    file::KeyFiles,
    pkcs11::{Pkcs11Config, Pkcs11Token},
};
use crate::error::{KeyError, ServiceError};

const MAX_THREADS_PER_BACKEND: usize = 8;
const KEY_STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// The locks of one backend. Each backend has its own, so that one that hangs does not block the others.
struct BackendLimiter {
    thread_permits: Arc<Semaphore>,
    pinning_lock: Mutex<()>,
}

impl BackendLimiter {
    fn new() -> Self {
        Self { thread_permits: Arc::new(Semaphore::new(MAX_THREADS_PER_BACKEND)), pinning_lock: Mutex::default() }
    }
}

/// All of a replica's signing keys for shards and their purposes.
pub struct KeyStore {
    pub files: KeyFiles,
    pub dkg_sessions: DkgSessions,
    pkcs11_token: Pkcs11Token,
    /// By key id.
    open_keys: Mutex<BTreeMap<String, Arc<dyn BackendKey>>>,
    file_limiter: BackendLimiter,
    pkcs11_limiter: BackendLimiter,
    kms_limiter: BackendLimiter,
}

impl KeyStore {
    pub fn new(data_directory: Dir, pkcs11_config: Option<Pkcs11Config>) -> Self {
        Self {
            files: KeyFiles::new(data_directory),
            dkg_sessions: DkgSessions::default(),
            pkcs11_token: Pkcs11Token::new(pkcs11_config),
            open_keys: Mutex::default(),
            file_limiter: BackendLimiter::new(),
            pkcs11_limiter: BackendLimiter::new(),
            kms_limiter: BackendLimiter::new(),
        }
    }

    fn get_limiter(&self, backend: &KeyBackend) -> &BackendLimiter {
        match backend {
            KeyBackend::File => &self.file_limiter,
            KeyBackend::Pkcs11(_) => &self.pkcs11_limiter,
            KeyBackend::Kms(_) => &self.kms_limiter,
        }
    }

    /// Takes the lock that a caller holds from creating a key in `backend` until it has recorded the key's id, so
    /// that concurrent callers do not create two keys.
    pub fn lock_pinning(&self, backend: &KeyBackend) -> MutexGuard<'_, ()> {
        self.get_limiter(backend).pinning_lock.lock()
    }

    /// Runs `work`, which uses `backend`, and waits at most [`KEY_STORE_TIMEOUT`] for it.
    ///
    /// `work` gets a detached thread, so that a backend that hangs blocks neither the replica nor its exit.
    pub async fn run_on_backend_thread<T: Send + 'static>(
        &self,
        backend: &KeyBackend,
        work: impl FnOnce() -> Result<T, ServiceError> + Send + 'static,
    ) -> Result<T, ServiceError> {
        let result = async {
            let permits = self.get_limiter(backend).thread_permits.clone();
            let permit = permits.acquire_owned().await.expect("the semaphore is never closed");
            let runtime = tokio::runtime::Handle::current();
            let (sender, receiver) = oneshot::channel();
            let run_work = move || {
                let _permit = permit;
                let _runtime_guard = runtime.enter();
                // The caller may have timed out.
                let _ = sender.send(work());
            };
            std::thread::Builder::new().name("key-store".into()).spawn(run_work).map_err(KeyError::SpawnThread)?;
            receiver.await.map_err(|_| KeyError::ThreadPanicked)?
        };
        let timeout = KEY_STORE_TIMEOUT;
        tokio::time::timeout(timeout, result).await.map_err(|_| KeyError::Timeout { timeout })?
    }

    /// Opens a key of `shard` in `backend`. It may block.
    ///
    /// With `expected_id`, the key must exist and have that id. Without it, a key is created if there is none.
    pub fn open_key(
        &self,
        shard: &str,
        backend: &KeyBackend,
        usage: KeyUsage,
        expected_id: Option<&str>,
    ) -> Result<Arc<dyn BackendKey>, ServiceError> {
        if let Some(key) = expected_id.and_then(|key_id| self.open_keys.lock().get(key_id).cloned()) {
            return Ok(key);
        }
        let key: Arc<dyn BackendKey> = match backend {
            KeyBackend::File => Arc::new(self.files.open_key(shard, usage, expected_id)?),
            KeyBackend::Pkcs11(label) => Arc::new(self.pkcs11_token.open_key(label, usage, expected_id.is_none())?),
            #[cfg(feature = "kms")]
            KeyBackend::Kms(kms_key_id) => Arc::new(super::kms::open_key(kms_key_id, usage)?),
            #[cfg(not(feature = "kms"))]
            KeyBackend::Kms(_) => return Err(KeyError::KmsNotBuilt.into()),
        };
        if let Some(expected_id) = expected_id
            && expected_id != key.id()
        {
            return Err(KeyError::KeyReplaced { expected_id: expected_id.into() }.into());
        }
        Ok(self.open_keys.lock().entry(key.id().into()).or_insert(key).clone())
    }

    /// Signs `message` with `key`. It may block.
    pub fn sign_message(&self, key: &dyn BackendKey, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        let result = key.sign(message);
        if result.is_err() {
            // A token's session may have been lost, so the next `open_key` opens the key again.
            self.open_keys.lock().remove(key.id());
        }
        result
    }

    /// Opens the feed key `public_key` of `shard`, which is not a threshold key. It may block.
    pub fn open_feed_key(
        &self,
        shard: &str,
        custody: &Custody,
        public_key: &VerifierKey,
    ) -> Result<Arc<dyn BackendKey>, ServiceError> {
        self.open_key(shard, &get_backend(custody), KeyUsage::Signature, Some(&format_key_id(public_key)))
    }

    /// Creates the feed key for a new epoch of `shard`, or finds it if a token already has a key with its label.
    pub async fn create_feed_key(
        self: &Arc<Self>,
        shard: String,
        custody: &Custody,
    ) -> Result<VerifierKey, ServiceError> {
        let backend = get_backend(custody);
        let open_key = {
            let key_store = self.clone();
            let backend = backend.clone();
            move || key_store.open_key(&shard, &backend, KeyUsage::Signature, None)
        };
        let key = self.run_on_backend_thread(&backend, open_key).await?;
        let public_key = key.id().strip_prefix(ED25519_ID_PREFIX).and_then(text::decode_base64);
        let verifier = public_key.and_then(|public_key| create_shard_verifier(&public_key));
        Ok(verifier.ok_or_else(|| KeyError::NotEd25519 { key: key.id().into() })?)
    }
}

fn get_backend(custody: &Custody) -> KeyBackend {
    match custody {
        Custody::Pkcs11(label) => KeyBackend::Pkcs11(label.clone()),
        Custody::File | Custody::Frost => KeyBackend::File,
    }
}
