//! Keys in AWS KMS: HMAC-SHA-256, and ECDSA on P-256 over a digest. The SDK finds the region and the credentials.

use std::time::Duration;

use aws_config::{retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_kms::{
    Client,
    primitives::Blob,
    types::{KeySpec, MacAlgorithmSpec, MessageType, SigningAlgorithmSpec},
};
use counterfoil_api::format_root_cause;
use counterfoil_verify::text;
use tokio::runtime::Handle;

use super::backend::{BackendKey, HMAC_ID_PREFIX, KeyUsage};
use crate::error::KeyError;

const ECDSA_ID_PREFIX: &str = "ecdsa-p256:";
const OPERATION_TIMEOUT: Duration = Duration::from_secs(4);
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A key in KMS.
pub struct KmsKey {
    client: Client,
    /// An alias can be pointed at another key, so requests name the key by its ARN.
    arn: String,
    usage: KeyUsage,
    id: String,
}

/// Finds the key with the id, ARN or alias `kms_key_id`. It blocks, on a thread that has entered the runtime.
pub fn open_key(kms_key_id: &str, usage: KeyUsage) -> Result<KmsKey, KeyError> {
    Handle::current().block_on(async {
        let client = create_client().await;
        let arn = resolve_arn(&client, kms_key_id, usage).await?;
        let id = match usage {
            KeyUsage::Mac => format!("{HMAC_ID_PREFIX}{arn}"),
            KeyUsage::Signature => {
                let response = client.get_public_key().key_id(&arn).send().await;
                let public_key = require_blob("GetPublicKey", response.map(|output| output.public_key))?;
                format!("{ECDSA_ID_PREFIX}{}", text::encode_base64(public_key))
            }
        };
        Ok(KmsKey { client, arn, usage, id })
    })
}

async fn create_client() -> Client {
    let timeout_config = TimeoutConfig::builder().operation_timeout(OPERATION_TIMEOUT).build();
    let retry_config = RetryConfig::standard().with_initial_backoff(INITIAL_RETRY_DELAY);
    Client::new(&aws_config::from_env().timeout_config(timeout_config).retry_config(retry_config).load().await)
}

/// Returns the ARN of `kms_key_id`, if its key spec suits `usage`.
async fn resolve_arn(client: &Client, kms_key_id: &str, usage: KeyUsage) -> Result<String, KeyError> {
    let expected_spec = match usage {
        KeyUsage::Mac => KeySpec::Hmac256,
        KeyUsage::Signature => KeySpec::EccNistP256,
    };
    let response = client.describe_key().key_id(kms_key_id).send().await;
    let metadata = response.map_err(|error| convert_error("DescribeKey", &error))?.key_metadata;
    metadata
        .filter(|metadata| metadata.key_spec() == Some(&expected_spec))
        .and_then(|metadata| metadata.arn)
        .ok_or_else(|| KeyError::KmsWrongSpec { key_id: kms_key_id.into(), expected_spec: expected_spec.to_string() })
}

impl KmsKey {
    async fn generate_mac(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        let request = self.client.generate_mac().key_id(&self.arn).mac_algorithm(MacAlgorithmSpec::HmacSha256);
        let response = request.message(Blob::new(message)).send().await;
        require_blob("GenerateMac", response.map(|output| output.mac))
    }

    async fn sign_digest(&self, digest: &[u8]) -> Result<Vec<u8>, KeyError> {
        let request = self.client.sign().key_id(&self.arn).signing_algorithm(SigningAlgorithmSpec::EcdsaSha256);
        let response = request.message_type(MessageType::Digest).message(Blob::new(digest)).send().await;
        require_blob("Sign", response.map(|output| output.signature))
    }
}

impl BackendKey for KmsKey {
    fn id(&self) -> &str {
        &self.id
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        match self.usage {
            KeyUsage::Mac => Handle::current().block_on(self.generate_mac(message)),
            KeyUsage::Signature => Handle::current().block_on(self.sign_digest(message)),
        }
    }
}

/// Returns the bytes that `operation` must have returned.
fn require_blob(
    operation: &'static str,
    response: Result<Option<Blob>, impl std::error::Error + 'static>,
) -> Result<Vec<u8>, KeyError> {
    let blob = response.map_err(|error| convert_error(operation, &error))?;
    blob.map(Blob::into_inner).ok_or(KeyError::KmsEmptyResponse { operation })
}

fn convert_error(operation: &'static str, error: &(dyn std::error::Error + 'static)) -> KeyError {
    KeyError::Kms { operation, root_cause: format_root_cause(error) }
}
