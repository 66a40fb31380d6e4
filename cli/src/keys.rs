//! Generating private keys and their files.

use std::path::Path;

use counterfoil_verify::SigningKey;
use zeroize::Zeroizing;

use crate::{
    error::{CliResult, Context},
    files::{self, FileError},
};

/// Generates a random key named `name`.
pub fn generate_key(name: &str) -> CliResult<SigningKey> {
    Ok(SigningKey::from_seed(name, &Zeroizing::new(rand::random()))?)
}

/// Generates a key, and writes it to the new file `path` and its public key to `path.pub`.
pub fn create_key_file(path: &Path, name: &str) -> CliResult<SigningKey> {
    let key = generate_key(name)?;
    let public_path = path.with_added_extension("pub");
    if public_path.exists() && !path.exists() {
        return Err(FileError::AlreadyExists.with_path(&public_path));
    }
    files::create_secret_file(path, &key.to_secret_text())?;
    std::fs::write(&public_path, format!("{}\n", key.verifier())).context(public_path.display())?;
    Ok(key)
}

/// Reads the key at `path`, or creates it with `name` if the file does not exist.
pub fn load_or_create_key(path: &Path, name: &str) -> CliResult<SigningKey> {
    if path.exists() { files::read_key(path) } else { create_key_file(path, name) }
}
