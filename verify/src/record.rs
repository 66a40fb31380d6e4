//! Signed records: the statements from which a cluster's trust is derived.
//!
//! A record is a signed note whose text is `counterfoil/record/v1`, then one line of JSON. Its id is the SHA-256 of
//! that text. [`crate::roster`] defines whose signatures each record needs.

mod change;

use std::{fmt, ops::Range, str::FromStr, sync::Arc};

pub use change::{Change, OwnerCommand, Placements, ReplicaKeys, Retirement, Role};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Hash, Result, SigningKey, VerifierKey,
    epoch::Epoch,
    error::{Format, ParseError, Unsupported},
    leaf::Time,
    note::{Note, Signature},
    text,
};

const HEADER: &str = "counterfoil/record/v1\n";
const UNVERSIONED_HEADER: &str = "counterfoil/record/";

/// The JSON line of a record.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Statement {
    time: Time,
    change: Change,
}

#[derive(Debug)]
struct RecordData {
    id: Hash,
    statement: Statement,
    note: Note,
    /// The text form of `note`.
    encoded_note: String,
}

/// A [`Change`] with unverified signatures. Cloning it is cheap. Records are equal if their signatures are equal too.
#[derive(Debug, Clone)]
pub struct Record(Arc<RecordData>);

impl Record {
    /// Creates a record with no signatures.
    pub fn new(time: Time, change: Change) -> Self {
        let statement = Statement { time, change };
        let json = serde_json::to_string(&statement).expect("a statement always serializes to JSON");
        Self::from_parts(statement, Note { text: format!("{HEADER}{json}\n"), signatures: Vec::new() })
    }

    fn from_parts(statement: Statement, note: Note) -> Self {
        Self(Arc::new(RecordData { id: Hash::digest(&note.text), encoded_note: note.to_string(), statement, note }))
    }

    /// Returns the record with the signature of `key` added.
    #[must_use]
    pub fn signed_with(&self, key: &SigningKey) -> Self {
        self.with_signature(key.sign(&self.0.note.text))
    }

    /// Returns the record with `line` added in sorted order. It replaces an earlier line of the same key.
    #[must_use]
    pub fn with_signature(&self, line: Signature) -> Self {
        let mut note = self.0.note.clone();
        note.signatures.retain(|existing| (&existing.name, existing.key_id) != (&line.name, line.key_id));
        note.signatures.push(line);
        note.signatures.sort();
        Self::from_parts(self.0.statement.clone(), note)
    }

    /// The hash of the record's text. Signatures do not affect it.
    pub fn id(&self) -> Hash {
        self.0.id
    }

    /// When the record was created, by its author's clock.
    pub fn time(&self) -> Time {
        self.0.statement.time
    }

    /// The record's content.
    pub fn change(&self) -> &Change {
        &self.0.statement.change
    }

    /// The owner command, if the record is one.
    pub fn command(&self) -> Option<&OwnerCommand> {
        match self.change() {
            Change::Command { command, .. } => Some(command),
            _ => None,
        }
    }

    /// The epoch, if the record begins one.
    pub fn epoch(&self) -> Option<&Epoch> {
        match self.command()? {
            OwnerCommand::Epoch(epoch) => Some(epoch),
            _ => None,
        }
    }

    /// Returns how many of `keys` have validly signed the record.
    pub fn count_signers<'a>(&self, keys: impl IntoIterator<Item = &'a VerifierKey>) -> usize {
        keys.into_iter().filter(|key| self.note().verify(key).is_ok()).count()
    }

    /// Returns true if at least one of `keys` has validly signed the record.
    pub fn is_signed_by_any(&self, keys: &[VerifierKey]) -> bool {
        keys.iter().any(|key| self.note().verify(key).is_ok())
    }

    /// Returns true if this is an owner record that `command_record` cites, or that retains `command_record`.
    pub fn authorizes_command(&self, command_record: &Self) -> bool {
        let Change::Owners { retained_commands, .. } = self.change() else { return false };
        let Change::Command { owner_record, .. } = command_record.change() else { return false };
        *owner_record == self.id() || retained_commands.contains(&command_record.id())
    }

    /// Returns true if this is a tombstone for any of `indexes` in the feed `origin`.
    pub fn erases_any_placement(&self, origin: &str, indexes: &Range<u64>) -> bool {
        let Some(OwnerCommand::Erase { placements, .. }) = self.command() else { return false };
        placements
            .iter()
            .any(|erased| erased.checkpoint.origin == origin && erased.ranges_within(indexes.clone()).next().is_some())
    }

    /// The record's text and signature lines.
    pub fn note(&self) -> &Note {
        &self.0.note
    }

    /// The encoded note, including its signature lines.
    pub fn as_str(&self) -> &str {
        &self.0.encoded_note
    }
}

impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Record {}

impl FromStr for Record {
    type Err = Error;

    fn from_str(encoded_note: &str) -> Result<Self> {
        if !encoded_note.starts_with(UNVERSIONED_HEADER) {
            return Err(ParseError::RecordHeader.into());
        }
        if !encoded_note.starts_with(HEADER) {
            return Err(Unsupported::Version(Format::Record).into());
        }
        // A proposal is a record with no signature lines yet, which the note format does not allow.
        let note = match encoded_note.strip_suffix("\n\n") {
            Some(text) => Note { text: format!("{text}\n"), signatures: Vec::new() },
            None => encoded_note.parse()?,
        };
        let json = note.text.strip_prefix(HEADER).and_then(|line| line.strip_suffix('\n')).unwrap_or_default();
        if json.bytes().any(|byte| byte < b' ') {
            return Err(ParseError::RecordControlCharacter.into());
        }
        let statement = serde_json::from_str(json).map_err(|error| ParseError::RecordJson(error.to_string()))?;
        Ok(Self::from_parts(statement, note))
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

text::impl_serde_as_text!(Record);

/// Returns the origin of a feed of `replica`. It depends on both keys, so no replica can open a feed under another
/// replica's origin.
pub fn derive_feed_origin(replica: &VerifierKey, feed_public_key: &[u8]) -> String {
    let hash = Hash::digest_parts(&[b"counterfoil/origin/v1\n", replica.public_bytes(), feed_public_key]);
    format!("counterfoil/{}/{hash:.32}", replica.name())
}
