//! Opens the key of each purpose. On first use the key is created or found, and its id is pinned in the feed.

use std::sync::Arc;

use counterfoil_shard::{
    entry::Event,
    signer::{PurposeConfig, PurposeKind, SignPayload},
};

use super::term::LeaderTerm;
use crate::{
    error::{RequestError, ServiceError},
    keys::{BackendKey, KeyUsage},
};

/// What the ledger says about a purpose.
struct Purpose {
    config: PurposeConfig,
    pinned_key_id: Option<String>,
}

impl LeaderTerm {
    /// Signs `payload` with the key of the purpose `name`.
    pub(super) async fn sign_with_purpose_key(
        self: &Arc<Self>,
        name: &str,
        payload: &SignPayload,
    ) -> Result<Vec<u8>, ServiceError> {
        let config = self.get_purpose(name)?.config;
        let message = payload.to_signing_input(config.origin.as_deref().unwrap_or_default());
        let term = self.clone();
        let name = name.to_owned();
        let sign_message = move || {
            let key = term.open_purpose_key(&name)?;
            Ok(term.member.context.key_store.sign_message(&*key, &message)?)
        };
        self.member.context.key_store.run_on_backend_thread(&config.key_backend, sign_message).await
    }

    /// Opens and pins the key of the purpose `name`, so that its id is known before the first request.
    pub(super) async fn prepare_purpose_key(self: &Arc<Self>, name: String) -> Result<(), ServiceError> {
        let config = self.get_purpose(&name)?.config;
        let term = self.clone();
        let open_key = move || term.open_purpose_key(&name);
        self.member.context.key_store.run_on_backend_thread(&config.key_backend, open_key).await?;
        Ok(())
    }

    /// Opens the purpose's pinned key, or else creates or finds a key and pins it. It blocks.
    fn open_purpose_key(&self, name: &str) -> Result<Arc<dyn BackendKey>, ServiceError> {
        let key_store = &self.member.context.key_store;
        let mut purpose = self.get_purpose(name)?;
        let _pinning_guard;
        if purpose.pinned_key_id.is_none() {
            _pinning_guard = key_store.lock_pinning(&purpose.config.key_backend);
            // Another thread may have pinned a key while this one waited for the lock.
            purpose = self.get_purpose(name)?;
        }
        let Purpose { config, pinned_key_id } = purpose;
        let usage = if config.kind == PurposeKind::Mac { KeyUsage::Mac } else { KeyUsage::Signature };
        let key =
            key_store.open_key(&self.member.epoch().shard, &config.key_backend, usage, pinned_key_id.as_deref())?;
        if pinned_key_id.is_none() {
            if !self.is_active() {
                return Err(ServiceError::NoMajority);
            }
            self.write_event(Event::PinKey { purpose: name.into(), key: key.id().into() })?;
        }
        Ok(key)
    }

    fn get_purpose(&self, name: &str) -> Result<Purpose, RequestError> {
        let signer = &self.member.ledger_replica.lock().ledger.signer;
        match signer.register.purposes.get(name).zip(signer.purposes.get(name)) {
            Some((config, record)) => Ok(Purpose { config: config.clone(), pinned_key_id: record.key_id.clone() }),
            None => Err(RequestError::PurposeDropped { purpose: name.into() }),
        }
    }
}
