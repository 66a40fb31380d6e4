//! C2SP `.tlog-proof` files, and the data that Counterfoil puts in their `extra` line.
//!
//! The extra data is a version line, then fields. A field is `name length\n`, that many bytes, and `\n`. The fields are
//! one `leaf`, one `salt` in hex, any number of `record`, and at most one `body`, in that order.

use std::{fmt, str::FromStr};

use crate::{
    Error, Hash, Result, SignedCheckpoint,
    error::{Format, ProofError, Unsupported},
    leaf::Salt,
    record::Record,
    text,
};

const HEADER: &str = "c2sp.org/tlog-proof@v1";
const UNVERSIONED_HEADER: &str = "c2sp.org/tlog-proof@v";
const EXTRA_LINE_PREFIX: &str = "extra ";
const EXTRA_HEADER: &str = "counterfoil/proof/v1\n";
const UNVERSIONED_EXTRA_HEADER: &str = "counterfoil/proof/";
const MAX_RECORDS: usize = 1024;
/// The typical size of the extra data without its body.
const EXTRA_CAPACITY_HINT: usize = 2048;

/// An unverified inclusion proof.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Proof {
    /// The decoded `extra` line.
    pub extra: Option<Vec<u8>>,
    /// The entry's index in the log.
    pub index: u64,
    /// The Merkle path, from the leaf's sibling upward.
    pub path: Vec<Hash>,
    /// The checkpoint that the path leads to.
    pub checkpoint: SignedCheckpoint,
}

impl FromStr for Proof {
    type Err = Error;

    /// Parses a proof file. It tolerates the changes that [`text::normalize_text`] reverts, and padded lines.
    fn from_str(file_content: &str) -> Result<Self> {
        let proof_text = strip_line_padding(text::normalize_text(file_content));
        if proof_text.contains('\r') {
            return Err(ProofError::LoneCarriageReturn.into());
        }
        validate_header(proof_text.lines().next().unwrap_or_default())?;
        let (path_section, checkpoint) = proof_text.split_once("\n\n").ok_or(ProofError::MissingCheckpoint)?;
        let mut lines = path_section.split('\n').skip(1).peekable();
        let extra = lines
            .next_if(|line| line.starts_with(EXTRA_LINE_PREFIX))
            .map(|line| text::decode_base64(&line[EXTRA_LINE_PREFIX.len()..]).ok_or(ProofError::InvalidExtraEncoding))
            .transpose()?;
        let index = lines.next().and_then(|line| text::parse_decimal(line.strip_prefix("index ")?));
        let index = index.ok_or(ProofError::InvalidIndex)?;
        let path = lines.map(Hash::from_base64).collect::<Option<_>>().ok_or(ProofError::InvalidPath)?;
        Ok(Self { extra, index, path, checkpoint: checkpoint.parse()? })
    }
}

fn validate_header(first_line: &str) -> Result<()> {
    if first_line == HEADER {
        return Ok(());
    }
    match first_line.strip_prefix(UNVERSIONED_HEADER).and_then(text::parse_decimal) {
        Some(_) => Err(Unsupported::Version(Format::Proof).into()),
        None => Err(ProofError::InvalidHeader.into()),
    }
}

/// Removes the trailing spaces and tabs that copying from a terminal or an email adds to each line.
///
/// A signed line may end with a space, so this applies only if the header, which cannot, is padded.
fn strip_line_padding(proof_text: String) -> String {
    const PADDING: [char; 2] = [' ', '\t'];
    if !proof_text.strip_prefix(HEADER).is_some_and(|rest| rest.starts_with(PADDING)) {
        return proof_text;
    }
    proof_text.lines().flat_map(|line| [line.trim_end_matches(PADDING), "\n"]).collect()
}

impl fmt::Display for Proof {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{HEADER}")?;
        if let Some(extra) = &self.extra {
            writeln!(formatter, "{EXTRA_LINE_PREFIX}{}", text::encode_base64(extra))?;
        }
        writeln!(formatter, "index {}", self.index)?;
        for hash in &self.path {
            writeln!(formatter, "{}", hash.to_base64())?;
        }
        write!(formatter, "\n{}", self.checkpoint)
    }
}

text::impl_serde_as_text!(Proof);

/// The unverified data that a Counterfoil proof carries about its entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProofExtra<'a> {
    /// The entry's leaf.
    pub leaf: &'a [u8],
    /// The salt of the leaf's commitment.
    pub salt: Salt,
    /// The signed records that lead to the feed's key.
    pub records: Vec<Record>,
    /// The entry's body, unless the proof omits it.
    pub body: Option<&'a [u8]>,
}

impl<'a> ProofExtra<'a> {
    /// Returns the bytes for [`Proof::extra`].
    pub fn encode(&self) -> Vec<u8> {
        let mut output = Vec::with_capacity(EXTRA_CAPACITY_HINT + self.body.map_or(0, <[u8]>::len));
        output.extend(EXTRA_HEADER.as_bytes());
        write_field(&mut output, "leaf", self.leaf);
        write_field(&mut output, "salt", const_hex::encode(self.salt).as_bytes());
        for record in &self.records {
            write_field(&mut output, "record", record.as_str().as_bytes());
        }
        if let Some(body) = self.body {
            write_field(&mut output, "body", body);
        }
        output
    }

    /// Parses the extra data of `proof`. Only the bytes that [`Self::encode`] writes are accepted.
    pub fn from_proof(proof: &'a Proof) -> Result<Self> {
        let (extra, encoded_records) = Self::parse_without_records(proof)?;
        let records = encoded_records.into_iter().map(parse_record).collect::<Result<_>>()?;
        Ok(Self { records, ..extra })
    }

    /// Like [`Self::from_proof`], but leaves `records` empty and returns their bytes, since parsing them takes most of
    /// the time.
    pub fn parse_without_records(proof: &'a Proof) -> Result<(Self, Vec<&'a [u8]>)> {
        let extra = proof.extra.as_deref().unwrap_or_default();
        let Some(unparsed) = extra.strip_prefix(EXTRA_HEADER.as_bytes()) else {
            if extra.starts_with(UNVERSIONED_EXTRA_HEADER.as_bytes()) {
                return Err(Unsupported::Version(Format::ProofExtra).into());
            }
            return Err(Unsupported::ForeignProof.into());
        };
        let mut reader = FieldReader { unparsed };
        let leaf = reader.read_field("leaf").ok_or(ProofError::InvalidExtraFields)?;
        let salt = reader.read_field("salt").and_then(parse_salt).ok_or(ProofError::InvalidExtraFields)?;
        let encoded_records = std::iter::from_fn(|| reader.read_field("record")).take(MAX_RECORDS).collect();
        let body = reader.read_field("body");
        if !reader.unparsed.is_empty() {
            return Err(ProofError::InvalidExtraFields.into());
        }
        Ok((Self { leaf, salt, records: Vec::new(), body }, encoded_records))
    }
}

fn write_field(output: &mut Vec<u8>, name: &str, value: &[u8]) {
    output.extend(format!("{name} {}\n", value.len()).as_bytes());
    output.extend(value);
    output.push(b'\n');
}

struct FieldReader<'a> {
    unparsed: &'a [u8],
}

impl<'a> FieldReader<'a> {
    /// Consumes the next field and returns its value, if it is well-formed and has this `name`.
    fn read_field(&mut self, name: &str) -> Option<&'a [u8]> {
        let rest = self.unparsed.strip_prefix(name.as_bytes())?.strip_prefix(b" ")?;
        let line_end = memchr::memchr(b'\n', rest)?;
        let length = text::parse_decimal(str::from_utf8(&rest[..line_end]).ok()?)?;
        let (value, rest) = rest[line_end + 1..].split_at_checked(length.try_into().ok()?)?;
        self.unparsed = rest.strip_prefix(b"\n")?;
        Some(value)
    }
}

/// Accepts only lower-case hex with no prefix.
fn parse_salt(hex: &[u8]) -> Option<Salt> {
    const_hex::decode_to_array(hex).ok().filter(|salt| const_hex::encode(salt).as_bytes() == hex)
}

/// Accepts only a record that encodes to `encoded` again.
fn parse_record(encoded: &[u8]) -> Result<Record> {
    let record: Record = String::from_utf8_lossy(encoded).parse()?;
    if record.as_str().as_bytes() != encoded {
        return Err(ProofError::InvalidExtraFields.into());
    }
    Ok(record)
}
