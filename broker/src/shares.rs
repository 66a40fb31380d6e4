//! The password of a login that cannot be leased, split into Shamir shares for named holders.
//!
//! This protects the password at rest only: PostgreSQL needs all of it, so an unsealed broker holds it in memory.
//!
//! The shared secret is the password, padded with zero bytes, followed by a checksum. Since the checksum is itself
//! shared, fewer holders than the threshold cannot test guesses against it.

use std::collections::BTreeMap;

use blahaj::Sharks;
use counterfoil_client::ErrorKind;
use counterfoil_verify::{Hash, text};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{
    format_version::FormatVersion,
    name::{InvalidName, validate_name},
    random::generate_random_hex,
    record::SEALED_CAVEAT,
};

/// Passwords are padded to this length, so that a share does not reveal their length.
const MAX_PASSWORD_BYTES: usize = 256;
const SECRET_BYTES: usize = MAX_PASSWORD_BYTES + size_of::<Hash>();
/// A share's x-coordinate is one nonzero byte.
const MAX_HOLDERS: usize = 255;
const MIN_THRESHOLD: usize = 2;

/// One holder's share, as it is stored in a file.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Share {
    version: FormatVersion,
    caveat: String,
    pub(crate) database: String,
    holder: String,
    holders: Vec<String>,
    threshold: u8,
    /// A random id, which distinguishes the shares of one split from those of another.
    #[serde(rename = "set")]
    set_id: String,
    /// The x-coordinate, then one y-coordinate for each byte of the secret, in base64.
    #[serde(rename = "share")]
    encoded_point: Zeroizing<String>,
}

/// Why a password cannot be split or recovered. No variant holds a password or a share.
#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error("holder {holder} is named twice; name different holders")]
    DuplicateHolder { holder: String },
    #[error("there are {holder_count} holders, and the limit is {MAX_HOLDERS}")]
    TooManyHolders { holder_count: usize },
    #[error("the threshold is {threshold}, expected {MIN_THRESHOLD} to the number of holders, which is {holder_count}")]
    InvalidThreshold { threshold: u8, holder_count: usize },
    #[error("the password must be one line of 1 to {MAX_PASSWORD_BYTES} bytes")]
    InvalidPassword,
    #[error("the share of {holder:?} is corrupt, or is not its holder's")]
    InvalidShare { holder: String },
    #[error("the shares for {database} do not fit together; all were discarded, so submit them again")]
    Mismatch { database: String },
}

impl ShareError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Mismatch { .. } => ErrorKind::Refused,
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// Returns one share for each of `holders`, in order. Any `threshold` of them recover `password`.
pub fn split_password(
    database: &str,
    password: &str,
    holders: &[String],
    threshold: u8,
) -> Result<Vec<Share>, ShareError> {
    validate_holders(holders, threshold)?;
    validate_name(database)?;
    if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) || password.contains(['\0', '\n']) {
        return Err(ShareError::InvalidPassword);
    }
    let set_id = generate_random_hex::<8>();
    let label = format_label(database, holders, threshold, &set_id);
    // The full capacity prevents a reallocation, which would leave a copy of the password in memory.
    let mut secret = Zeroizing::new(Vec::with_capacity(SECRET_BYTES));
    secret.extend_from_slice(password.as_bytes());
    secret.resize(MAX_PASSWORD_BYTES, 0);
    let checksum = compute_checksum(&label, &secret);
    secret.extend(checksum.0);
    let shares = holders.iter().zip(Sharks(threshold).dealer(&secret)).map(|(holder, point)| Share {
        version: FormatVersion,
        caveat: SEALED_CAVEAT.into(),
        database: database.into(),
        holder: holder.clone(),
        holders: holders.into(),
        threshold,
        set_id: set_id.clone(),
        encoded_point: text::encode_base64(Zeroizing::new(Vec::from(&point))).into(),
    });
    Ok(shares.collect())
}

fn validate_holders(holders: &[String], threshold: u8) -> Result<(), ShareError> {
    for holder in holders {
        validate_name(holder)?;
    }
    if let Some(holder) = holders.iter().duplicates().next() {
        return Err(ShareError::DuplicateHolder { holder: holder.clone() });
    }
    let holder_count = holders.len();
    if holder_count > MAX_HOLDERS {
        return Err(ShareError::TooManyHolders { holder_count });
    }
    if !(MIN_THRESHOLD..=holder_count).contains(&threshold.into()) {
        return Err(ShareError::InvalidThreshold { threshold, holder_count });
    }
    Ok(())
}

/// Returns the text that all shares of one split have in common. The checksum covers it.
fn format_label(database: &str, holders: &[String], threshold: u8, set_id: &str) -> String {
    format!("{database}\n{}\n{threshold}\n{set_id}\n", holders.join(" "))
}

fn compute_checksum(label: &str, padded_password: &[u8]) -> Hash {
    Hash::digest_parts(&[label.as_bytes(), padded_password])
}

impl Share {
    fn format_label(&self) -> String {
        format_label(&self.database, &self.holders, self.threshold, &self.set_id)
    }

    /// Decodes the point. Its x-coordinate must be the position of `holder` in `holders`, counted from 1.
    fn decode_point(&self) -> Option<blahaj::Share> {
        let bytes = Zeroizing::new(text::decode_base64(&self.encoded_point)?);
        let (x_coordinate, y_coordinates) = bytes.split_first()?;
        let holder_index = usize::from(*x_coordinate).checked_sub(1)?;
        if self.holders.get(holder_index) != Some(&self.holder) || y_coordinates.len() != SECRET_BYTES {
            return None;
        }
        blahaj::Share::try_from(&bytes[..]).ok()
    }
}

/// The state of a database's shares after one was added. `holders` are those who have submitted theirs.
pub(crate) enum ShareProgress {
    Incomplete { holders: Vec<String>, missing_count: usize },
    Recovered { holders: Vec<String>, password: Zeroizing<String> },
}

/// The shares that have been submitted, by database and then by holder.
#[derive(Default)]
pub(crate) struct ShareCollector(BTreeMap<String, BTreeMap<String, Share>>);

impl ShareCollector {
    /// Adds `share`. The database's shares are discarded once they recover its password, or turn out not to match.
    pub fn add_share(&mut self, share: Share) -> Result<ShareProgress, ShareError> {
        if share.decode_point().is_none() {
            return Err(ShareError::InvalidShare { holder: share.holder });
        }
        let database = share.database.clone();
        let threshold = share.threshold;
        let label = share.format_label();
        let mut shares = self.0.remove(&database).unwrap_or_default();
        if shares.values().any(|other| other.format_label() != label) {
            return Err(ShareError::Mismatch { database });
        }
        shares.insert(share.holder.clone(), share);
        let holders = shares.keys().cloned().collect();
        let missing_count = usize::from(threshold).saturating_sub(shares.len());
        if missing_count > 0 {
            self.0.insert(database, shares);
            return Ok(ShareProgress::Incomplete { holders, missing_count });
        }
        let points: Vec<_> = shares.values().filter_map(Share::decode_point).collect();
        let password = recover_password(&points, threshold, &label).ok_or(ShareError::Mismatch { database })?;
        Ok(ShareProgress::Recovered { holders, password })
    }
}

/// Returns `None` unless `points` yield a secret whose checksum matches under `label`.
fn recover_password(points: &[blahaj::Share], threshold: u8, label: &str) -> Option<Zeroizing<String>> {
    let secret = Zeroizing::new(Sharks(threshold).recover(points).ok()?);
    let (padded_password, checksum) = secret.split_at_checked(MAX_PASSWORD_BYTES)?;
    if compute_checksum(label, padded_password).0 != checksum {
        return None;
    }
    Some(str::from_utf8(padded_password).ok()?.trim_end_matches('\0').to_owned().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_shares() -> [Share; 3] {
        let holders = ["ada", "bo", "cy"].map(String::from);
        split_password("shop", "test password", &holders, 2).unwrap().try_into().ok().unwrap()
    }

    fn copy_share(share: &Share) -> Share {
        serde_json::from_str(&serde_json::to_string(share).unwrap()).unwrap()
    }

    #[test]
    fn only_a_threshold_of_different_holders_recovers_the_password() {
        let [ada, _, cy] = create_shares();
        let mut collector = ShareCollector::default();
        for share in [copy_share(&ada), ada] {
            assert!(matches!(collector.add_share(share), Ok(ShareProgress::Incomplete { missing_count: 1, .. })));
        }
        let Ok(ShareProgress::Recovered { holders, password }) = collector.add_share(cy) else { panic!("sealed") };
        assert_eq!(holders, ["ada", "cy"]);
        assert_eq!(*password, "test password");
    }

    #[test]
    fn a_share_of_another_split_discards_the_collected_shares() {
        let [ada, bo, _] = create_shares();
        let [_, other_bo, _] = create_shares();
        let mut collector = ShareCollector::default();
        assert!(collector.add_share(ada).is_ok());
        assert!(matches!(collector.add_share(other_bo), Err(ShareError::Mismatch { .. })));
        assert!(matches!(collector.add_share(bo), Ok(ShareProgress::Incomplete { .. })));
    }

    #[test]
    fn altered_shares_are_rejected() {
        let [ada, mut bo, mut cy] = create_shares();
        let mut collector = ShareCollector::default();
        bo.holder = "ada".into();
        assert!(matches!(collector.add_share(bo), Err(ShareError::InvalidShare { .. })));
        cy.threshold = 1;
        assert!(matches!(collector.add_share(cy), Err(ShareError::Mismatch { .. })));
        assert!(matches!(collector.add_share(ada), Ok(ShareProgress::Incomplete { .. })));
    }

    #[test]
    fn invalid_splits_are_rejected() {
        let split = |password, holders: [&str; 2], threshold| {
            split_password("shop", password, &holders.map(String::from), threshold)
        };
        assert!(matches!(split("p", ["a", "a"], 2), Err(ShareError::DuplicateHolder { .. })));
        assert!(matches!(split("p", ["a", "b"], 1), Err(ShareError::InvalidThreshold { .. })));
        assert!(matches!(split("p", ["a", "b"], 3), Err(ShareError::InvalidThreshold { .. })));
        assert!(matches!(split("", ["a", "b"], 2), Err(ShareError::InvalidPassword)));
    }
}
