//! Keys in a PKCS#11 token, found by label. A missing key is generated in the token, and cannot be extracted.

use std::path::PathBuf;

use counterfoil_verify::{Hash, text};
use cryptoki::{
    context::{CInitializeArgs, CInitializeFlags, Pkcs11},
    error::{Error, RvError},
    mechanism::{
        Mechanism,
        eddsa::{EddsaParams, EddsaSignatureScheme},
    },
    object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle},
    session::{Session, UserType},
    types::AuthPin,
};
use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::backend::{BackendKey, ED25519_ID_PREFIX, HMAC_ID_PREFIX, KeyUsage};
use crate::error::KeyError;

/// The object identifier 1.3.101.112, in DER.
const ED25519_CURVE: [u8; 5] = [0x06, 0x03, 0x2b, 0x65, 0x70];
const ED25519_POINT_BYTES: usize = 32;
/// The length of a point with the tag and length bytes of a DER octet string.
const WRAPPED_POINT_BYTES: usize = ED25519_POINT_BYTES + 2;
const HMAC_KEY_BYTES: u8 = 32;
/// An HMAC key's id is a hash of its MAC of this message.
const FINGERPRINT_MESSAGE: &[u8] = b"counterfoil/key-id/v1";

/// How to reach a PKCS#11 token.
#[derive(Clone)]
pub struct Pkcs11Config {
    /// The shared library that implements PKCS#11.
    pub module_path: PathBuf,
    /// The label of the token within that module.
    pub token_label: String,
    /// The user PIN.
    pub pin: Zeroizing<String>,
}

/// The configured token, if there is one. Its module is loaded on first use.
pub struct Pkcs11Token {
    config: Option<Pkcs11Config>,
    state: Mutex<LoginState>,
}

#[derive(Default)]
struct LoginState {
    module: Option<Pkcs11>,
    /// A token locks itself after a few wrong PINs, so a wrong PIN is never tried twice.
    is_pin_wrong: bool,
}

/// A key in a token, with a session of its own.
pub struct Pkcs11Key {
    session: Mutex<Session>,
    handle: ObjectHandle,
    usage: KeyUsage,
    id: String,
}

impl Pkcs11Token {
    pub fn new(config: Option<Pkcs11Config>) -> Self {
        Self { config, state: Mutex::default() }
    }

    /// Opens the key with `label`. If there is none and `may_generate` is set, it generates one.
    pub fn open_key(&self, label: &str, usage: KeyUsage, may_generate: bool) -> Result<Pkcs11Key, KeyError> {
        let session = self.open_session()?;
        let class = match usage {
            KeyUsage::Mac => ObjectClass::SECRET_KEY,
            KeyUsage::Signature => ObjectClass::PRIVATE_KEY,
        };
        let handle = match find_object(&session, class, label)? {
            Some(handle) => handle,
            None if may_generate => generate_key(&session, label, usage)?,
            None => return Err(KeyError::LabelNotFound { label: label.into() }),
        };
        let id = match usage {
            KeyUsage::Mac => {
                let mac = session.sign(&Mechanism::Sha256Hmac, handle, FINGERPRINT_MESSAGE)?;
                format!("{HMAC_ID_PREFIX}{}", Hash::digest(mac).to_base64())
            }
            KeyUsage::Signature => read_ed25519_key_id(&session, label)?,
        };
        Ok(Pkcs11Key { session: Mutex::new(session), handle, usage, id })
    }

    /// Opens a session and logs in. The state stays locked throughout, so that logins never overlap.
    fn open_session(&self) -> Result<Session, KeyError> {
        let config = self.config.as_ref().ok_or(KeyError::Pkcs11NotConfigured)?;
        let mut state = self.state.lock();
        let module = match &state.module {
            Some(module) => module.clone(),
            None => state.module.insert(load_module(config)?).clone(),
        };
        let slot = module
            .get_slots_with_token()?
            .into_iter()
            .find(|slot| module.get_token_info(*slot).is_ok_and(|token| token.label() == config.token_label))
            .ok_or_else(|| KeyError::TokenNotFound { token_label: config.token_label.clone() })?;
        let session = module.open_rw_session(slot)?;
        if !state.is_pin_wrong {
            match session.login(UserType::User, Some(&AuthPin::from(config.pin.as_str()))) {
                Ok(()) | Err(Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => return Ok(session),
                Err(Error::Pkcs11(RvError::PinIncorrect, _)) => state.is_pin_wrong = true,
                Err(error) => return Err(error.into()),
            }
        }
        Err(KeyError::WrongPin { token_label: config.token_label.clone() })
    }
}

impl BackendKey for Pkcs11Key {
    fn id(&self) -> &str {
        &self.id
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        let mechanism = match self.usage {
            KeyUsage::Mac => Mechanism::Sha256Hmac,
            KeyUsage::Signature => Mechanism::Eddsa(EddsaParams::new(EddsaSignatureScheme::Pure)),
        };
        Ok(self.session.lock().sign(&mechanism, self.handle, message)?)
    }
}

fn load_module(config: &Pkcs11Config) -> Result<Pkcs11, Error> {
    let module = Pkcs11::new(&config.module_path)?;
    match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
        Ok(()) | Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => Ok(module),
        Err(error) => Err(error),
    }
}

fn find_object(session: &Session, class: ObjectClass, label: &str) -> Result<Option<ObjectHandle>, KeyError> {
    match session.find_objects(&[Attribute::Class(class), Attribute::Label(label.into())])?[..] {
        [] => Ok(None),
        [handle] => Ok(Some(handle)),
        _ => Err(KeyError::AmbiguousLabel { label: label.into() }),
    }
}

/// Generates a persistent key that cannot be extracted, and returns the handle that signs.
fn generate_key(session: &Session, label: &str, usage: KeyUsage) -> Result<ObjectHandle, Error> {
    let common_template = [Attribute::Token(true), Attribute::Label(label.into())];
    let mut secret_template = common_template.to_vec();
    secret_template.extend([
        Attribute::Private(true),
        Attribute::Sensitive(true),
        Attribute::Extractable(false),
        Attribute::Sign(true),
    ]);
    match usage {
        KeyUsage::Mac => {
            let length = Attribute::ValueLen(std::ffi::c_ulong::from(HMAC_KEY_BYTES).into());
            secret_template.extend([Attribute::KeyType(KeyType::GENERIC_SECRET), length]);
            session.generate_key(&Mechanism::GenericSecretKeyGen, &secret_template)
        }
        KeyUsage::Signature => {
            let mut public_template = common_template.to_vec();
            public_template.extend([Attribute::Verify(true), Attribute::EcParams(ED25519_CURVE.into())]);
            let (_, private_handle) =
                session.generate_key_pair(&Mechanism::EccEdwardsKeyPairGen, &public_template, &secret_template)?;
            Ok(private_handle)
        }
    }
}

fn read_ed25519_key_id(session: &Session, label: &str) -> Result<String, KeyError> {
    let handle = find_object(session, ObjectClass::PUBLIC_KEY, label)?
        .ok_or_else(|| KeyError::LabelNotFound { label: label.into() })?;
    match &session.get_attributes(handle, &[AttributeType::EcPoint])?[..] {
        // Tokens differ in whether they wrap the point in a DER octet string.
        [Attribute::EcPoint(point)] if matches!(point.len(), ED25519_POINT_BYTES | WRAPPED_POINT_BYTES) => {
            let public_key = &point[point.len() - ED25519_POINT_BYTES..];
            Ok(format!("{ED25519_ID_PREFIX}{}", text::encode_base64(public_key)))
        }
        _ => Err(KeyError::NotEd25519 { key: label.into() }),
    }
}
