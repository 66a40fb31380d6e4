//! Arguments and value parsers that several commands share.

use counterfoil_client::owner::ShardConfig;
use counterfoil_shard::DEFAULT_SHARD;
use counterfoil_verify::{
    leaf::validate_name,
    shard::{Custody, Fence},
};
use serde::de::DeserializeOwned;

#[derive(clap::Args)]
pub struct ShardArg {
    /// The shard
    #[arg(long, default_value = DEFAULT_SHARD, value_parser = parse_name)]
    pub shard: String,
}

/// How a shard is run. In a ceremony, a setting that is not given is unchanged.
#[derive(clap::Args)]
pub struct ShardConfigArgs {
    /// The replicas that cosign for it [default: every witness]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    group: Option<Vec<String>>,
    /// The replica that mints, if the shard is not on etcd [default: the one asked]
    #[arg(long, value_name = "NAME")]
    minter: Option<String>,
    /// Where batches are committed: embedded or etcd [default: etcd, if the replica asked has it]
    #[arg(long, value_parser = parse_fence)]
    fence: Option<Fence>,
    /// Where its key is stored: file, pkcs11:LABEL, or frost for a threshold key among the group [default: file]
    #[arg(long, value_name = "PLACE", value_parser = parse_custody)]
    custody: Option<Custody>,
    /// How many holders of a threshold key must sign a batch [default: a majority]
    #[arg(long, value_name = "M")]
    m_code: Option<u16>,
    /// How many owners must sign a change of register or policy [default: 2]
    #[arg(long, value_name = "M")]
    m_pol: Option<u16>,
}

impl From<ShardConfigArgs> for ShardConfig {
    fn from(ShardConfigArgs { group, minter, fence, custody, m_code, m_pol }: ShardConfigArgs) -> Self {
        Self { group, minter, fence, custody, m_code, m_pol }
    }
}

/// Parses the name of a shard, a purpose, a requester or an attempt.
pub fn parse_name(text: &str) -> counterfoil_verify::Result<String> {
    validate_name(text)?;
    Ok(text.into())
}

/// Parses the serde name of a unit variant, in any letter case.
pub fn parse_variant<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_value(text.to_lowercase().into()).ok()
}

fn parse_fence(text: &str) -> Result<Fence, &'static str> {
    parse_variant(text).ok_or("give embedded or etcd")
}

fn parse_custody(text: &str) -> Result<Custody, &'static str> {
    match text.split_once(':') {
        Some((backend, label)) if backend.eq_ignore_ascii_case("pkcs11") && !label.is_empty() => {
            Ok(Custody::Pkcs11(label.into()))
        }
        _ => parse_variant(text).ok_or("give file, frost or pkcs11:LABEL"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custody_ignores_letter_case_except_in_its_label() {
        assert_eq!(parse_custody("FROST"), Ok(Custody::Frost));
        assert_eq!(parse_custody("PKCS11:Key:1"), Ok(Custody::Pkcs11("Key:1".into())));
        assert!(parse_custody("pkcs11:").is_err());
    }
}
