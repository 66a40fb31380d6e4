//! A holder's state in distributed key generation (DKG), by which a threshold key is never whole anywhere.
//!
//! A coordinator starts each of the three parts and distributes the public packages. Secret shares go directly from
//! holder to holder, each with a hash of the packages that its sender received. So the coordinator can neither read a
//! share nor send different packages to two holders.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use counterfoil_verify::{Hash, VerifierKey};
use frost_ed25519::{
    Identifier,
    keys::dkg::{self, round1, round2},
};
use parking_lot::Mutex;
use rand_core::OsRng;
use zeroize::Zeroizing;

use super::frost::{KeyShare, to_identifier};
use crate::{error::KeyError, peer::wire::encode_postcard};

/// A new session evicts the oldest beyond this number.
const MAX_SESSIONS: usize = 4;
/// The most holders of one key.
pub const MAX_HOLDERS: usize = u8::MAX as usize;

/// The key generations in progress, newest first.
#[derive(Default)]
pub struct DkgSessions(Mutex<VecDeque<DkgSession>>);

/// A secret share that this holder must send to `recipient`.
pub struct DealtShare {
    pub recipient: VerifierKey,
    /// A hash of the group and its public packages, as this holder received them.
    pub transcript: Hash,
    pub share: Zeroizing<Vec<u8>>,
}

struct DkgSession {
    id: Hash,
    /// The holders' witness keys.
    group: Vec<VerifierKey>,
    member_index: usize,
    /// The secret and the public package of part 1, until part 2 consumes them.
    round1_state: Option<(round1::SecretPackage, Bytes)>,
    /// The secret and the transcript of part 2, until part 3 consumes them.
    round2_state: Option<(round2::SecretPackage, Hash)>,
    /// The other holders' public packages.
    packages: BTreeMap<Identifier, round1::Package>,
    /// The other holders' shares, each with its sender's transcript. They may arrive before this holder has dealt.
    received_shares: BTreeMap<Identifier, (Hash, round2::Package)>,
}

impl DkgSessions {
    /// Part 1: starts a session as the holder at `member_index`, and returns its public package. `group` has at most
    /// [`MAX_HOLDERS`] keys.
    pub fn begin_session(
        &self,
        session_id: Hash,
        group: Vec<VerifierKey>,
        member_index: usize,
        threshold: u16,
    ) -> Result<Bytes, KeyError> {
        let (secret, package) = dkg::part1(to_identifier(member_index), group.len() as u16, threshold, OsRng)?;
        let own_package = Bytes::from(package.serialize()?);
        let mut sessions = self.0.lock();
        sessions.push_front(DkgSession {
            id: session_id,
            group,
            member_index,
            round1_state: Some((secret, own_package.clone())),
            round2_state: None,
            packages: BTreeMap::new(),
            received_shares: BTreeMap::new(),
        });
        sessions.truncate(MAX_SESSIONS);
        Ok(own_package)
    }

    /// Part 2: takes every holder's public package by member index, and returns a share for each other holder.
    pub fn deal_shares(&self, session_id: Hash, packages: BTreeMap<usize, Bytes>) -> Result<Vec<DealtShare>, KeyError> {
        self.with_session(session_id, |session| session.deal_shares(packages))
    }

    /// Stores the share that the holder with the witness key `sender` dealt to this one.
    pub fn add_share(
        &self,
        session_id: Hash,
        sender: &VerifierKey,
        transcript: Hash,
        share: &[u8],
    ) -> Result<(), KeyError> {
        self.with_session(session_id, |session| {
            let Some(sender_index) = session.group.iter().position(|holder| holder == sender) else {
                return Err(KeyError::DkgSenderNotHolder { sender: sender.name().into() });
            };
            let share = round2::Package::deserialize(share)?;
            session.received_shares.insert(to_identifier(sender_index), (transcript, share));
            Ok(())
        })
    }

    /// Part 3: computes this holder's key share. It fails unless every other holder sent the same transcript.
    pub fn finish_session(&self, session_id: Hash) -> Result<KeyShare, KeyError> {
        self.with_session(session_id, DkgSession::compute_key_share)
    }

    fn with_session<T>(
        &self,
        session_id: Hash,
        operation: impl FnOnce(&mut DkgSession) -> Result<T, KeyError>,
    ) -> Result<T, KeyError> {
        let mut sessions = self.0.lock();
        let session = sessions.iter_mut().find(|session| session.id == session_id);
        operation(session.ok_or(KeyError::DkgSessionNotFound)?)
    }
}

impl DkgSession {
    fn deal_shares(&mut self, mut packages: BTreeMap<usize, Bytes>) -> Result<Vec<DealtShare>, KeyError> {
        let transcript = Hash::digest(encode_postcard(&(&self.group, &packages)));
        let relayed_package = packages.remove(&self.member_index);
        let Some((secret, own_package)) = self.round1_state.take() else { return Err(KeyError::DkgPackageChanged) };
        if relayed_package != Some(own_package) {
            return Err(KeyError::DkgPackageChanged);
        }
        for (member_index, package) in packages.range(..self.group.len()) {
            self.packages.insert(to_identifier(*member_index), round1::Package::deserialize(package)?);
        }
        let (secret, shares) = dkg::part2(secret, &self.packages)?;
        self.round2_state = Some((secret, transcript));

        let mut dealt_shares = Vec::new();
        for (member_index, holder) in self.group.iter().enumerate() {
            if let Some(share) = shares.get(&to_identifier(member_index)) {
                let share = Zeroizing::new(share.serialize()?);
                dealt_shares.push(DealtShare { recipient: holder.clone(), transcript, share });
            }
        }
        Ok(dealt_shares)
    }

    fn compute_key_share(&mut self) -> Result<KeyShare, KeyError> {
        let (secret, transcript) = self.round2_state.take().ok_or(KeyError::DkgNotDealt)?;
        let matching_shares = std::mem::take(&mut self.received_shares)
            .into_iter()
            .filter(|(_, (sender_transcript, _))| *sender_transcript == transcript)
            .map(|(sender, (_, share))| (sender, share))
            .collect();
        let (key_package, public_key_package) = dkg::part3(&secret, &self.packages, &matching_shares)?;
        Ok(KeyShare { key_package, public_key_package })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use frost_ed25519::SigningPackage;

    use super::*;
    use crate::golden::create_key;

    const SESSION_ID: Hash = Hash([1; 32]);

    struct Holders {
        keys: Vec<VerifierKey>,
        sessions: [DkgSessions; 2],
        packages: BTreeMap<usize, Bytes>,
    }

    impl Holders {
        fn begin() -> Self {
            let keys: Vec<_> = ["a", "b"].map(|name| create_key(name).cosignature_verifier()).into();
            let sessions = [DkgSessions::default(), DkgSessions::default()];
            let begin = |index: usize| sessions[index].begin_session(SESSION_ID, keys.clone(), index, 2).unwrap();
            let packages = BTreeMap::from([(0, begin(0)), (1, begin(1))]);
            Self { keys, sessions, packages }
        }

        fn deliver_share(&self, sender_index: usize, packages: BTreeMap<usize, Bytes>) {
            let dealt = self.sessions[sender_index].deal_shares(SESSION_ID, packages).unwrap().remove(0);
            let recipient = &self.sessions[1 - sender_index];
            recipient.add_share(SESSION_ID, &self.keys[sender_index], dealt.transcript, &dealt.share).unwrap();
        }
    }

    #[test]
    fn generated_shares_create_a_valid_signature() {
        let holders = Holders::begin();
        holders.deliver_share(0, holders.packages.clone());
        holders.deliver_share(1, holders.packages.clone());
        let key_shares = holders.sessions.map(|sessions| Arc::new(sessions.finish_session(SESSION_ID).unwrap()));

        let (nonces, commitments): (Vec<_>, Vec<_>) = key_shares.iter().map(KeyShare::commit_nonces).unzip();
        let identifiers = [to_identifier(0), to_identifier(1)];
        let package = SigningPackage::new(identifiers.into_iter().zip(commitments).collect(), b"message");
        let shares = nonces.into_iter().map(|nonces| nonces.sign_package(&package).unwrap());
        let signature = key_shares[0].aggregate_shares(&package, &identifiers.into_iter().zip(shares).collect());

        let signature = frost_ed25519::Signature::deserialize(&signature.unwrap()).unwrap();
        key_shares[1].public_key_package.verifying_key().verify(b"message", &signature).unwrap();
    }

    #[test]
    fn a_holder_rejects_a_changed_copy_of_its_package() {
        let holders = Holders::begin();
        let mut packages = holders.packages.clone();
        packages.insert(0, packages[&1].clone());
        assert!(matches!(holders.sessions[0].deal_shares(SESSION_ID, packages), Err(KeyError::DkgPackageChanged)));
    }

    #[test]
    fn holders_that_received_different_packages_get_no_key() {
        let holders = Holders::begin();
        let mut extended_packages = holders.packages.clone();
        extended_packages.insert(9, Bytes::new());
        holders.deliver_share(0, holders.packages.clone());
        holders.deliver_share(1, extended_packages);
        assert!(matches!(holders.sessions[0].finish_session(SESSION_ID), Err(KeyError::Frost(_))));
    }
}
