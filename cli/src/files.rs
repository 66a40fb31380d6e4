//! Reading the small files named in arguments, and creating secret files. Every error names its file.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    str::FromStr,
};

use counterfoil_verify::{SigningKey, VerifierKey, text};
use encoding_rs_io::DecodeReaderBytesBuilder;
use zeroize::Zeroizing;

use crate::error::{CliError, CliResult, Context, ExitKind};

const MAX_SMALL_FILE_MIB: u64 = 16;
const MAX_SMALL_FILE_BYTES: u64 = MAX_SMALL_FILE_MIB << 20;
const SECRET_FILE_MODE: u32 = 0o600;

/// Why a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("the file is over {MAX_SMALL_FILE_MIB} MiB, which is too large for this kind of file")]
    TooLarge,
    #[error("the file is not text; save it as UTF-8")]
    NotText,
    #[error("the file contains no PEM certificate")]
    NoCertificate,
    #[error("the file contains no token")]
    NoToken,
    #[error("the file already exists; choose another name")]
    AlreadyExists,
}

impl FileError {
    /// Converts this to a usage error about the file at `path`.
    pub fn with_path(self, path: &Path) -> CliError {
        CliError::from_source(ExitKind::Usage, self).context(path.display())
    }
}

/// Opens the file at `path`, or standard input if `path` is `-`.
pub fn open_input(path: &Path) -> CliResult<Box<dyn Read + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).context(path.display())?))
}

/// Transcodes UTF-16 that has a byte order mark to UTF-8, and strips the mark. Other bytes are unchanged.
pub fn decode_to_utf8(reader: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Reads all of `reader`, up to the limit for small files. `path` is used in errors.
pub fn read_bytes(path: &Path, reader: impl Read) -> CliResult<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_SMALL_FILE_BYTES + 1).read_to_end(&mut bytes).context(path.display())?;
    if bytes.len() as u64 > MAX_SMALL_FILE_BYTES {
        return Err(FileError::TooLarge.with_path(path));
    }
    Ok(bytes)
}

/// Reads a small UTF-8 or UTF-16 file.
pub fn read_text(path: &Path) -> CliResult<String> {
    let bytes = read_bytes(path, decode_to_utf8(open_input(path)?))?;
    String::from_utf8(bytes).map_err(|_| FileError::NotText.with_path(path))
}

/// Reads a text with CRLF converted to LF, so that its hash does not depend on the editor that saved it.
pub fn read_text_with_lf(path: &Path) -> CliResult<String> {
    Ok(read_text(path)?.replace("\r\n", "\n"))
}

/// Reads a format that has no trailing whitespace, and removes any that an editor or a mail client has added.
pub fn read_normalized_text(path: &Path) -> CliResult<String> {
    let text = text::normalize_text(&read_text(path)?).replace('\r', "\n");
    Ok(text.lines().flat_map(|line| [line.trim_ascii_end(), "\n"]).collect())
}

/// Reads a password, a PIN or a PEM key.
pub fn read_secret(path: &Path) -> CliResult<Zeroizing<String>> {
    let text = Zeroizing::new(read_text(path)?);
    Ok(counterfoil_broker::config::parse_password(&text))
}

/// Reads a PEM file that contains at least one certificate.
pub fn read_certificates(path: &Path) -> CliResult<String> {
    let pem = read_text(path)?;
    if !pem.contains("-----BEGIN CERTIFICATE-----") {
        return Err(FileError::NoCertificate.with_path(path));
    }
    Ok(pem)
}

/// Reads a small file and parses it.
pub fn parse_file<T: FromStr<Err: Into<CliError>>>(path: &Path) -> CliResult<T> {
    read_text(path)?.parse().context(path.display())
}

/// Reads a bearer token. The result may have surrounding whitespace.
pub fn read_token(path: &Path) -> CliResult<Zeroizing<String>> {
    let token = Zeroizing::new(read_text(path)?);
    if token.trim().is_empty() {
        return Err(FileError::NoToken.with_path(path));
    }
    Ok(token)
}

/// Reads a private key.
pub fn read_key(path: &Path) -> CliResult<SigningKey> {
    // The usual error would print the argument, which here is the secret.
    if path.to_string_lossy().starts_with("PRIVATE+KEY+") {
        return Err(CliError::usage("give the private key's file, not the key itself"));
    }
    let text = Zeroizing::new(read_text(path)?);
    SigningKey::from_secret_text(&text).context(path.display())
}

/// Parses an argument that is a public key, or the path of a file that contains one.
pub fn parse_public_key_arg(argument: &str) -> CliResult<VerifierKey> {
    let path = Path::new(argument);
    let text = if path.is_file() { read_text(path)? } else { argument.into() };
    Ok(text.trim().parse()?)
}

/// Creates a file that only its owner can read, and syncs it. It fails if `path` exists.
pub fn create_secret_file(path: &Path, contents: &str) -> CliResult {
    let write_file = || {
        let mut file = File::options().write(true).create_new(true).mode(SECRET_FILE_MODE).open(path)?;
        file.write_all(contents.as_bytes())?;
        file.sync_all()
    };
    match write_file() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(FileError::AlreadyExists.with_path(path)),
        result => result.context(path.display()),
    }
}

/// Returns the size of the file at `path`, or `None` if it is not a regular file, such as a pipe.
pub fn get_regular_file_size(path: &Path) -> Option<u64> {
    let metadata = path.metadata().ok()?;
    metadata.is_file().then_some(metadata.len())
}
