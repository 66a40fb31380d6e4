//! C2SP signed notes: a text, an empty line, then one line for each signature.

use std::{fmt, str::FromStr};

pub use crate::signature::Signature;
use crate::{Error, Result, VerifierKey, error::NoteError};

/// The maximum number of signature lines in a note.
pub const MAX_SIGNATURES: usize = 100;

/// A text and its unverified signature lines.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    /// The signed text, including its final newline.
    pub text: String,
    /// The signature lines, in file order.
    pub signatures: Vec<Signature>,
}

impl Note {
    /// Verifies every line that has the name and ID of `key`, and fails if one is invalid.
    ///
    /// Returns `None` if there is no such line. Otherwise the inner value is the latest timestamp, in seconds since
    /// 1970, if `key` makes cosignatures.
    pub fn verify_signatures_by(&self, key: &VerifierKey) -> Result<Option<Option<u64>>> {
        let mut latest = None;
        for line in self.signatures.iter().filter(|line| key.matches_signature(line)) {
            let timestamp = key.verify(&self.text, line)?;
            latest = latest.max(Some(timestamp));
        }
        Ok(latest)
    }

    /// Verifies that `key` signed the text.
    pub fn verify(&self, key: &VerifierKey) -> Result<()> {
        match self.verify_signatures_by(key)? {
            Some(_) => Ok(()),
            None => Err(Error::Unsigned(key.label())),
        }
    }
}

impl FromStr for Note {
    type Err = Error;

    fn from_str(note: &str) -> Result<Self> {
        if note.bytes().any(|byte| byte < b' ' && byte != b'\n') {
            return Err(NoteError::ControlCharacter.into());
        }
        let (text, signature_lines) = note.rsplit_once("\n\n").ok_or(NoteError::MissingSeparator)?;
        let signature_lines = signature_lines.strip_suffix('\n').ok_or(NoteError::Truncated)?;
        let signatures: Vec<Signature> =
            signature_lines.split('\n').take(MAX_SIGNATURES + 1).map(str::parse).collect::<Result<_>>()?;
        if signatures.len() > MAX_SIGNATURES {
            return Err(NoteError::TooManySignatures.into());
        }
        Ok(Self { text: format!("{text}\n"), signatures })
    }
}

impl fmt::Display for Note {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{}", self.text)?;
        for line in &self.signatures {
            writeln!(formatter, "{line}")?;
        }
        Ok(())
    }
}
