//! The error type of every command, and the exit status and JSON that report it.

use std::{error::Error, fmt::Display, io, sync::Arc};

use counterfoil_client::{self as client, Error as ClientError, owner::OwnerError};
use counterfoil_log as log;
use counterfoil_server::StartError;
use counterfoil_verify::{
    self as verify,
    error::{ParseError, RecordError},
};
use itertools::Itertools;
use serde_json::{Value, json};

/// The result of a command, or of one of its steps.
pub type CliResult<T = ()> = Result<T, CliError>;

/// The last paragraph of `counterfoil --help`.
pub const EXIT_CODES_HELP: &str = "Exit codes: 0 done or verified; 1 the evidence is wrong; \
    2 bad usage or unreadable input; 3 not found; 4 cannot tell yet, try again; 5 refused.";

/// The exit status of a failed command. Of several failures, the one with the lowest status is reported.
///
/// Its string form is the `code` in JSON output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ExitKind {
    #[strum(serialize = "wrong")]
    VerificationFailed = 1,
    Usage = 2,
    NotFound = 3,
    TryAgain = 4,
    Refused = 5,
}

/// Why a command failed. `Display` gives the whole message, with each cause once.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CliError {
    /// A request to a replica failed.
    #[error("{source}{}", get_flag_advice(.source))]
    Client { source: Arc<ClientError> },
    /// A mint, redeem or sign request failed. The message starts with the error code, which scripts match.
    #[error("{}: {source}{}", .source.to_code_string(), get_flag_advice(.source))]
    ShardRequest { source: Arc<ClientError> },
    /// Another library, or the operating system, returned an error.
    #[error("{}", format_causes(.source))]
    Library { exit_kind: ExitKind, source: Arc<dyn Error + Send + Sync> },
    /// The command itself rejected its arguments, or found a negative result.
    #[error("{message}")]
    Command { exit_kind: ExitKind, message: String },
    /// The reader of standard output, such as `head`, has exited. No message is printed.
    #[error("standard output is closed")]
    BrokenPipe,
    /// `source` concerns `subject`, such as a file.
    #[error("{subject}: {source}")]
    Context { subject: String, source: Box<CliError> },
    /// `source`, followed by what to do next. `advice` starts with its own punctuation.
    #[error("{source}{advice}")]
    Advice { advice: String, source: Box<CliError> },
    /// `source`, with the object of fields that JSON output shows beside `ok` and `error`.
    #[error("{source}")]
    Details { details: Value, source: Box<CliError> },
}

impl CliError {
    /// An error that the command itself detected. For an error value, use [`CliError::from_source`].
    pub fn new(exit_kind: ExitKind, message: impl Display) -> Self {
        Self::Command { exit_kind, message: message.to_string() }
    }

    /// [`CliError::new`] with exit status 1.
    pub fn verification_failed(message: impl Display) -> Self {
        Self::new(ExitKind::VerificationFailed, message)
    }

    /// [`CliError::new`] with exit status 2.
    pub fn usage(message: impl Display) -> Self {
        Self::new(ExitKind::Usage, message)
    }

    /// Wraps a library's error. The message includes the chain of its sources.
    pub fn from_source(exit_kind: ExitKind, source: impl Error + Send + Sync + 'static) -> Self {
        Self::Library { exit_kind, source: Arc::new(source) }
    }

    /// Wraps the error of a mint, redeem or sign request.
    pub fn from_shard_request(source: ClientError) -> Self {
        Self::ShardRequest { source: Arc::new(source) }
    }

    /// Prefixes the message with `subject`.
    pub fn context(self, subject: impl Display) -> Self {
        Self::Context { subject: subject.to_string(), source: Box::new(self) }
    }

    /// Appends a period and the sentence `advice` to the message.
    pub fn with_advice(self, advice: impl Display) -> Self {
        Self::Advice { advice: format!(". {advice}"), source: Box::new(self) }
    }

    /// Appends a semicolon and the clause `hint`, if there is one, to the message.
    fn with_hint(self, hint: Option<impl Display>) -> Self {
        match hint {
            Some(hint) => Self::Advice { advice: format!("; {hint}"), source: Box::new(self) },
            None => self,
        }
    }

    /// Replaces the extra fields of the JSON output with those of the object `details`.
    pub fn with_details(self, details: Value) -> Self {
        Self::Details { details, source: Box::new(self) }
    }

    /// Adds one field to the JSON output.
    pub fn with_detail_field(self, name: &str, value: impl Into<Value>) -> Self {
        let mut details = self.collect_details();
        details[name] = value.into();
        self.with_details(details)
    }

    /// The exit status.
    pub fn exit_kind(&self) -> ExitKind {
        match self {
            Self::Client { source } | Self::ShardRequest { source } => source.kind().into(),
            Self::Library { exit_kind, .. } | Self::Command { exit_kind, .. } => *exit_kind,
            Self::BrokenPipe => ExitKind::Usage,
            Self::Context { source, .. } | Self::Advice { source, .. } | Self::Details { source, .. } => {
                source.exit_kind()
            }
        }
    }

    /// Returns true if the cause is [`CliError::BrokenPipe`].
    pub fn is_broken_pipe(&self) -> bool {
        match self {
            Self::BrokenPipe => true,
            Self::Context { source, .. } | Self::Advice { source, .. } | Self::Details { source, .. } => {
                source.is_broken_pipe()
            }
            _ => false,
        }
    }

    /// The object that `--json` prints.
    pub fn to_json(&self) -> Value {
        let exit_kind = self.exit_kind();
        let code: &str = exit_kind.into();
        let mut json = self.collect_details();
        json["ok"] = false.into();
        json["error"] = json!({"code": code, "exit": exit_kind as u8, "message": self.to_string()});
        json
    }

    fn collect_details(&self) -> Value {
        match self {
            Self::Client { source } if let Some(problem) = source.problem() => json!({"problem": problem}),
            Self::ShardRequest { source } => {
                json!({"problem": {"code": source.to_code_string(), "detail": self.to_string()}})
            }
            Self::Details { details, .. } => details.clone(),
            Self::Context { source, .. } | Self::Advice { source, .. } => source.collect_details(),
            _ => json!({}),
        }
    }
}

/// Returns the suffix that names the flag or action that resolves `error`, or an empty string.
fn get_flag_advice(error: &ClientError) -> &'static str {
    match error {
        ClientError::PlainHttp { .. } => "; use https, or pass --plain-http",
        ClientError::TokenRequired { .. } => "; give --token-file, or set COUNTERFOIL_TOKEN",
        ClientError::UntrustedCertificate { .. } => "; pass the replica's tls.crt, or its CA, with --ca",
        ClientError::Unreachable { .. } | ClientError::Timeout { .. } => "; check that it is running",
        ClientError::InvalidCaBundle => "; check the file given with --ca",
        ClientError::PolicyRequired => "; give one with --policy FILE",
        _ => "",
    }
}

/// Returns the command that resolves `error`, if there is one.
fn get_verify_hint(error: &verify::Error) -> Option<&'static str> {
    match error {
        verify::Error::Malformed(ParseError::NotACapability) => Some("`counterfoil mint` prints one"),
        verify::Error::BadRecord(RecordError::OwnerConflict(_)) => Some("`counterfoil owner settle` builds one"),
        verify::Error::BadRecord(RecordError::ShardNeedsTwoOwners) => Some("add another with `counterfoil owner add`"),
        _ => None,
    }
}

/// Returns the flag or command that resolves `error`, if there is one.
fn format_owner_hint(error: &OwnerError) -> Option<String> {
    let hint = match error {
        OwnerError::RecordRejected(error) => get_verify_hint(error)?,
        OwnerError::TooManyWitnesses => "use --role writer",
        OwnerError::MemberNotFound { .. } => "`counterfoil status` lists the replicas",
        OwnerError::RecoveryKeyRequired => {
            "create one with `counterfoil keygen recovery.key`, keep it offline, \
             and add `--recovery recovery.key.pub`; or add --no-recovery"
        }
        OwnerError::OwnerNotFound { .. } | OwnerError::TwoOwnersRequired => "`counterfoil owner list` shows the owners",
        OwnerError::ShardNotActive { .. } => "`counterfoil status` says why",
        OwnerError::NotCeremonyRecord { .. } => "`counterfoil ceremony propose` writes one",
        OwnerError::NotCeremonySigner { .. } => "for the recovery key, add --recovery",
        OwnerError::ShardContested { records, .. } => {
            let choices = records.iter().map(|id| format!("--keep {id}")).join(" or ");
            return Some(format!("agree on one coordinator, and add {choices}"));
        }
        OwnerError::EmptyErasureQuery => "give --id, --older-than, or PATH=VALUE",
        OwnerError::InvalidConfirmation => "--confirm takes the value that the dry run printed",
        OwnerError::ConfirmationMismatch => "run it again without --confirm",
        _ => return None,
    };
    Some(hint.into())
}

/// Formats `error` and its sources, except those that a previous message already includes.
fn format_causes(error: &dyn Error) -> String {
    let mut message = error.to_string();
    for source in std::iter::successors(error.source(), |&source| source.source()) {
        let cause = source.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

impl From<client::ErrorKind> for ExitKind {
    fn from(kind: client::ErrorKind) -> Self {
        match kind {
            client::ErrorKind::VerificationFailed => Self::VerificationFailed,
            client::ErrorKind::InvalidInput => Self::Usage,
            client::ErrorKind::NotFound => Self::NotFound,
            client::ErrorKind::Unavailable => Self::TryAgain,
            client::ErrorKind::Refused => Self::Refused,
        }
    }
}

impl From<verify::ErrorKind> for ExitKind {
    fn from(kind: verify::ErrorKind) -> Self {
        match kind {
            verify::ErrorKind::Invalid => Self::VerificationFailed,
            verify::ErrorKind::Unreadable => Self::Usage,
            verify::ErrorKind::Incomplete => Self::TryAgain,
        }
    }
}

impl From<ClientError> for CliError {
    fn from(source: ClientError) -> Self {
        Self::Client { source: Arc::new(source) }
    }
}

impl From<OwnerError> for CliError {
    fn from(error: OwnerError) -> Self {
        let message = error.to_string();
        match error {
            OwnerError::Client(source) => source.into(),
            // The source is converted on its own, so that it keeps its advice and its problem document.
            OwnerError::ShardLeftFrozen { source, .. } | OwnerError::PostCheckIncomplete { source, .. } => {
                Self::from(*source).context(message)
            }
            error => {
                let hint = format_owner_hint(&error);
                Self::from_source(error.kind().into(), error).with_hint(hint)
            }
        }
    }
}

impl From<verify::Error> for CliError {
    fn from(error: verify::Error) -> Self {
        let hint = get_verify_hint(&error);
        Self::from_source(error.kind().into(), error).with_hint(hint)
    }
}

impl From<log::Error> for CliError {
    fn from(error: log::Error) -> Self {
        Self::from_source(counterfoil_audit::classify_storage_error(&error).into(), error)
    }
}

impl From<StartError> for CliError {
    fn from(error: StartError) -> Self {
        let exit_kind = match &error {
            StartError::Log(error) => counterfoil_audit::classify_storage_error(error).into(),
            StartError::Unreachable { .. } => ExitKind::TryAgain,
            StartError::InviteRejected { .. } => ExitKind::Refused,
            _ => ExitKind::Usage,
        };
        Self::from_source(exit_kind, error)
    }
}

impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        Self::from_source(ExitKind::Usage, error)
    }
}

impl From<serde_json::Error> for CliError {
    fn from(error: serde_json::Error) -> Self {
        Self::from_source(ExitKind::Usage, error)
    }
}

/// [`CliError::context`] for results.
pub trait Context<T> {
    /// Converts the error, and prefixes its message with `subject`.
    fn context(self, subject: impl Display) -> CliResult<T>;
}

impl<T, E: Into<CliError>> Context<T> for Result<T, E> {
    fn context(self, subject: impl Display) -> CliResult<T> {
        self.map_err(|error| error.into().context(subject))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_the_released_codes() {
        let expected_codes = [
            (ExitKind::VerificationFailed, "wrong", 1),
            (ExitKind::Usage, "usage", 2),
            (ExitKind::NotFound, "not_found", 3),
            (ExitKind::TryAgain, "try_again", 4),
            (ExitKind::Refused, "refused", 5),
        ];
        for (exit_kind, code, exit) in expected_codes {
            let expected = json!({"ok": false, "error": {"code": code, "exit": exit, "message": "text"}});
            assert_eq!(CliError::new(exit_kind, "text").to_json(), expected);
        }
    }

    #[test]
    fn wrappers_keep_the_exit_status_and_the_fields() {
        let error = CliError::from_shard_request(ClientError::NoQuorum).with_detail_field("attempt", "a1");
        let json = error.context("file").with_advice("Retry").to_json();
        assert_eq!(json["error"]["exit"], 4);
        assert_eq!(json["problem"]["code"], "no_quorum");
        assert_eq!(json["attempt"], "a1");
    }

    #[test]
    fn an_empty_message_is_not_a_broken_pipe() {
        assert!(!CliError::usage("").is_broken_pipe());
        assert!(CliError::BrokenPipe.context("file").is_broken_pipe());
    }
}
