//! Syntax errors. Input that may be a private key or an access token is never quoted.

use crate::hash::HASH_SYNTAX_MESSAGE;

const LONE_CR_MESSAGE: &str = "it has a CR with no LF after it; save it with LF or CRLF line ends";

/// The format that an input violates, and the violated rule. Each message continues "not a valid …".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// A hash is not 64 hex digits.
    #[error("{HASH_SYNTAX_MESSAGE}")]
    Hash,
    /// A name fails [`validate_name`](crate::leaf::validate_name).
    #[error("name: use 1 to 64 letters, digits, dots, dashes, underscores or @")]
    Name,
    /// A time is not in RFC 3339, or is before 1970.
    #[error("time: use RFC 3339, such as 2027-01-02T08:00:00Z")]
    Time,
    /// A key's name has a forbidden character.
    #[error("key name: it must not be empty, or hold a space or a plus sign")]
    KeyName,
    /// A public key is malformed.
    #[error("public key: {0}")]
    PublicKey(KeyError),
    /// A private key is malformed.
    #[error("private key: {0}")]
    PrivateKey(KeyError),
    /// A note's signature line is malformed.
    #[error("signature line: it must be an em dash, a name and base64, in UTF-8")]
    SignatureLine,
    /// A signed note is malformed.
    #[error("signed note: {0}")]
    Note(NoteError),
    /// A checkpoint's text is malformed.
    #[error("checkpoint: {0}")]
    Checkpoint(CheckpointError),
    /// A leaf does not start with the required fields.
    #[error("leaf: it must hold v, kind, time, writer and sha256, in that order")]
    LeafHeader,
    /// A leaf does not end with a commitment.
    #[error("leaf: it must end with a SHA-256 in lower-case hex")]
    LeafCommitment,
    /// A proof is malformed.
    #[error("proof: {0}")]
    Proof(ProofError),
    /// A proof is well-formed, but its entry is not a mint entry.
    #[error("capability: it is the proof of an entry that grants nothing")]
    NotACapability,
    /// One line of a policy is malformed.
    #[error("policy: line {line_number}: {cause}")]
    PolicyLine {
        /// The line's number, starting at 1.
        line_number: usize,
        /// The violated rule.
        cause: PolicyLineError,
    },
    /// A policy has no `quorum` line.
    #[error("policy: it has no quorum line")]
    MissingQuorum,
    /// A record does not start with its header.
    #[error("record: its first line must be counterfoil/record/v1")]
    RecordHeader,
    /// A record's JSON contains a line break or another control character.
    #[error("record: its JSON must be one line, with no control character")]
    RecordControlCharacter,
    /// A record's JSON is not a statement. The field is the message of `serde_json`, whose errors cannot be cloned.
    #[error("record: {0}")]
    RecordJson(String),
    /// A query's filter is malformed.
    #[error("query: {0}")]
    Query(QueryError),
    /// A tile's path is not in its canonical form.
    #[error("tile path: it must look like tile/0/x001/234.p/8 or tile/entries/000")]
    TilePath,
    /// An entry of this many bytes does not fit an entry bundle.
    #[error("entry: it has {0} bytes, and the limit is 65,535")]
    EntryTooLarge(usize),
    /// An `add-checkpoint` request has no checkpoint.
    #[error("add-checkpoint request: it has no empty line before its checkpoint")]
    WitnessRequestCheckpoint,
    /// An `add-checkpoint` request does not start with the old size.
    #[error("add-checkpoint request: its first line must be `old SIZE`")]
    WitnessRequestOldSize,
    /// An `add-checkpoint` request has a malformed or oversized proof.
    #[error("add-checkpoint request: its proof must be at most 63 base64 hashes")]
    WitnessRequestProof,
}

/// Why a key's text is malformed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The text has fewer than three parts.
    #[error("it must have the form name+id+base64")]
    MissingPart,
    /// The name or the key ID is malformed.
    #[error("it must start with a name and eight hex digits")]
    InvalidLabel,
    /// The key material is not base64, or is empty.
    #[error("its last part is not base64")]
    InvalidMaterial,
    /// The key ID is not the one that the name and the key derive.
    #[error("its id does not match its name and key")]
    IdMismatch,
    /// A private key was given where a public key is required.
    #[error("this is a private key; give its public key instead")]
    UnexpectedPrivateKey,
    /// A private key lacks its prefix.
    #[error("it must start with PRIVATE+KEY+")]
    MissingPrivatePrefix,
    /// A private key is not an Ed25519 seed.
    #[error("it is not an Ed25519 key")]
    NotEd25519,
}

/// Why a signed note is malformed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoteError {
    /// The note contains an ASCII control character other than LF.
    #[error("it holds a control character")]
    ControlCharacter,
    /// No empty line separates the text from the signatures.
    #[error("it has no empty line before its signatures")]
    MissingSeparator,
    /// The note does not end with a signature line and LF.
    #[error("it must end with a signature line and a newline")]
    Truncated,
    /// The note exceeds [`MAX_SIGNATURES`](crate::note::MAX_SIGNATURES).
    #[error("it has more than 100 signatures")]
    TooManySignatures,
}

/// Why a checkpoint's text is malformed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The text contains an empty line.
    #[error("its text has an empty line")]
    EmptyLine,
    /// The text is empty.
    #[error("it has no origin line")]
    MissingOrigin,
    /// Line 2 is missing, or is not a canonical decimal.
    #[error("line 2 must be the tree's size")]
    InvalidSize,
    /// Line 3 is missing, or is not a hash.
    #[error("line 3 must be a base64 root hash")]
    InvalidRoot,
}

/// Why a proof is malformed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProofError {
    /// The file contains a CR that is not part of a CRLF.
    #[error("{LONE_CR_MESSAGE}")]
    LoneCarriageReturn,
    /// The first line is not the format's header.
    #[error("its first line must be c2sp.org/tlog-proof@v1")]
    InvalidHeader,
    /// The `extra` line is not base64.
    #[error("its extra line is not base64")]
    InvalidExtraEncoding,
    /// The decoded `extra` line has missing, surplus or non-canonical fields.
    #[error("its extra line must hold a leaf, a salt, records and a body")]
    InvalidExtraFields,
    /// The `index` line is missing or malformed.
    #[error("it has no index line")]
    InvalidIndex,
    /// A line of the Merkle path is not a hash.
    #[error("a line of its path is not a base64 hash")]
    InvalidPath,
    /// No empty line precedes a checkpoint.
    #[error("it ends before its checkpoint")]
    MissingCheckpoint,
}

/// Why a line of a policy is malformed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyLineError {
    /// The line is beyond the maximum number of lines.
    #[error("a policy has at most 20,000 lines")]
    TooManyLines,
    /// The line defines one name more than the maximum.
    #[error("a policy has at most 256 witnesses and groups")]
    TooManyNames,
    /// The line contains a CR that is not part of a CRLF.
    #[error("{LONE_CR_MESSAGE}")]
    LoneCarriageReturn,
    /// The line is not a comment, and contains a control character.
    #[error("it holds a control character")]
    ControlCharacter,
    /// The line has an unknown keyword, or the wrong number of words.
    #[error("expected `log KEY`, `witness NAME KEY`, `group NAME K MEMBERS` or `quorum NAME`")]
    InvalidSyntax,
    /// The line's key is malformed.
    #[error("not a valid public key: {0}")]
    InvalidKey(KeyError),
    /// The log key with this label is a cosignature key.
    #[error("the key {0} is a witness's, and cannot be listed as a log")]
    WitnessKeyAsLog(String),
    /// The log key with this label is listed on an earlier line, possibly under another name.
    #[error("the key {0} is already listed as a log")]
    DuplicateLog(String),
    /// The witness key with this label is listed on an earlier line, possibly under another name.
    #[error("the key {0} is already listed as a witness")]
    DuplicateWitness(String),
    /// The line is a second `quorum` line.
    #[error("a policy has only one quorum line")]
    DuplicateQuorum,
    /// The line is a second `# owner-record` line.
    #[error("a policy has only one owner-record line")]
    DuplicateOwnerRecord,
    /// The threshold is invalid for a group with this many members.
    #[error("the threshold must be any, all, or from 1 to the number of members, which is {0}")]
    InvalidThreshold(usize),
    /// This witness or group is a member of a group already.
    #[error("{0:?} is already in a group")]
    AlreadyGrouped(String),
    /// This name is defined on an earlier line, or is `none`.
    #[error("the name {0:?} is taken")]
    NameTaken(String),
    /// No earlier line defines this name.
    #[error("{0:?} is not defined on an earlier line")]
    UndefinedName(String),
}

/// Why a filter cannot be added to a query.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QueryError {
    /// No filter has the given name.
    #[error("there is no parameter {name:?} here; the filters are {}", .known_names.join(", "))]
    UnknownParameter {
        /// The given name.
        name: String,
        /// The names of all filters.
        known_names: &'static [&'static str],
    },
    /// This filter takes one value, and has one already.
    #[error("{0} can be given only once")]
    RepeatedParameter(&'static str),
    /// Entries of this kind cannot be queried.
    #[error("{0:?} is not a kind; the kinds are receipt and decision, and from shards mint, redemption and signer")]
    UnknownKind(String),
    /// The query has too many conditions or ids.
    #[error("it may have at most 16 conditions and 1,000 ids")]
    TooManyFilters,
    /// The time range ends before it starts.
    #[error("`from` is later than `to`")]
    ReversedTimeRange,
    /// A `text` filter is empty, or too long in lower case.
    #[error("the text to look for must be from 1 to 8,192 bytes")]
    InvalidTextLength,
    /// A condition has this many bytes, which is over the limit.
    #[error("a condition may have at most 8,192 bytes, and this one has {0}")]
    ConditionTooLong(usize),
    /// A condition's normalized form does not parse back to it.
    #[error("a condition may have at most 8,192 bytes once escaped, and no time before the year 0")]
    ConditionNotRepresentable,
    /// A condition uses `!=` or `~=`.
    #[error("the operators are =, ^= (prefix), <, <=, > and >=")]
    UnknownOperator,
    /// This condition has no operator.
    #[error("{0:?} is not a condition such as actor=agent-7; for an id or free text, use the id or text filter")]
    MissingOperator(String),
    /// This condition has an empty path.
    #[error("{0:?} has no path before its operator")]
    MissingPath(String),
    /// This condition's path ends with an unescaped space.
    #[error("{0:?} has a space before its operator; remove it, or write \\ before it if the key has one")]
    SpaceBeforeOperator(String),
    /// This date and time has no offset.
    #[error("{0:?} has no time zone; end it with Z or an offset (in a URL, write + as %2B)")]
    MissingTimeZone(String),
    /// This text is not a time expression.
    #[error(
        "{0:?} is ambiguous or not a time; write 2027-01-31, 2027-01-31T09:00:00Z, or how long ago, such as 30m, 24h \
         or 7d"
    )]
    InvalidTime(String),
}
