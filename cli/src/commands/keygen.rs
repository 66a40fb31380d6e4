//! `keygen`: generating a key pair.

use std::path::PathBuf;

use serde_json::json;

use crate::{error::CliResult, keys, output, settings::Settings};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the private key. The public key goes to FILE.pub
    #[arg(default_value = "counterfoil.key")]
    file: PathBuf,
    /// The key's name [default: the file's, without its extension]
    #[arg(long)]
    name: Option<String>,
}

pub fn run(settings: &Settings, Args { file, name }: Args) -> CliResult {
    // A key's name cannot contain a space or a plus sign.
    let name = name.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().replace([' ', '+'], "-"));
    let key = keys::create_key_file(&file, &name)?;
    if settings.json {
        return output::print_json(&json!({"file": file.to_string_lossy(), "vkey": key.verifier()}));
    }
    output::print_note(format_args!("Wrote the private key to {0}, and this public key to {0}.pub", file.display()));
    output::print_line(key.verifier())
}
