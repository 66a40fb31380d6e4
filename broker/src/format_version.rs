//! The `version` field of the broker's configuration, rules, requests, tickets and shares.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

const SUPPORTED_VERSION: u32 = 1;

/// Serializes as the supported version, and fails to deserialize from any other.
#[derive(Clone, Copy)]
pub struct FormatVersion;

impl<'de> Deserialize<'de> for FormatVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            SUPPORTED_VERSION => Ok(Self),
            version => Err(D::Error::custom(format_args!(
                "version {version} is not supported; this program reads version {SUPPORTED_VERSION}"
            ))),
        }
    }
}

impl Serialize for FormatVersion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(SUPPORTED_VERSION)
    }
}
