//! Adapters between the broker library and the command line's errors, files and settings.

use std::{io, path::Path};

use counterfoil_broker::{Error, config::Config, journal::Journal};

use crate::{
    error::{CliError, CliResult},
    files,
    settings::Settings,
};

impl From<Error> for CliError {
    fn from(error: Error) -> Self {
        Self::from_source(error.kind().into(), error)
    }
}

/// The broker's [`FileReader`](counterfoil_broker::config::FileReader). It accepts the encodings of other commands.
pub fn read_file(path: &Path) -> io::Result<String> {
    files::read_text(path).map_err(io::Error::other)
}

/// Reads the broker's configuration at `path`.
pub fn load_config(path: &Path) -> CliResult<Config> {
    Ok(Config::load(path, &read_file).map_err(Error::from)?)
}

/// Runs `future` to completion on a new single-threaded runtime.
pub fn block_on<T>(future: impl Future<Output = T>) -> CliResult<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = runtime.block_on(future);
    // Dropping the runtime would wait for a pending read of standard input, which cannot be cancelled.
    runtime.shutdown_background();
    Ok(output)
}

/// Runs `operation` with the broker's records in the log that `settings` name.
pub fn with_journal<T>(settings: &Settings, operation: impl AsyncFnOnce(&Journal) -> CliResult<T>) -> CliResult<T> {
    let client = settings.create_client()?;
    client.block_on(async { operation(&Journal::new(client.as_async())).await })
}
