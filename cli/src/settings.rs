//! The flags that every command shares, their defaults from the data directory, and the clients that they configure.
//!
//! The data directory's token, certificate and policy apply only to the *local replica*: the one whose URL is stored
//! in that directory. Those given by a flag or an environment variable apply to every URL.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use backon::{BlockingRetryable, ExponentialBuilder};
use counterfoil_client::{ClientBuilder, blocking::Client};
use counterfoil_log::{ADMIN_TOKEN_FILE, OWNER_KEY_FILE, POLICY_FILE};
use counterfoil_server::{CERTIFICATE_FILE, URL_FILE};
use counterfoil_verify::{Policy, SigningKey};
use serde::Serialize;
use zeroize::Zeroizing;

use crate::{
    error::{CliError, CliResult, ExitKind},
    files, output,
};

/// The second owner's key, which `signer setup` creates in the data directory for evaluation by one person.
pub const SECOND_OWNER_KEY_FILE: &str = "second-owner.key";
/// The requester's key, which `signer setup` creates in the data directory.
pub const REQUEST_KEY_FILE: &str = "requester.key";

const TOKEN_PREFIX: &str = "cft_";
/// Backoff while waiting for a starting replica to write its URL file: about three seconds in total.
const URL_FILE_INITIAL_DELAY: Duration = Duration::from_millis(50);
const URL_FILE_MAX_RETRIES: usize = 6;

/// The global flags.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Common options")]
pub struct Settings {
    /// The replica's data directory [default: counterfoil, in your user data directory]
    #[arg(long, global = true, env = "COUNTERFOIL_DIR")]
    pub dir: Option<PathBuf>,
    /// The replica's URL, or several separated by commas for failover [default: the data directory's replica]
    #[arg(long, global = true, env = "COUNTERFOIL_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// A file that contains the token; or set COUNTERFOIL_TOKEN to the token itself
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Your private key [default: the data directory's owner.key, or for requests its requester.key]
    #[arg(long, global = true, value_name = "FILE", env = "COUNTERFOIL_KEY", hide_env_values = true)]
    pub key: Option<PathBuf>,
    /// The trust policy that you have pinned [default: the data directory's trust.policy]
    #[arg(long, global = true, value_name = "FILE", env = "COUNTERFOIL_POLICY")]
    pub policy: Option<PathBuf>,
    /// Trust only this certificate or CA for https
    #[arg(long, global = true, value_name = "FILE", env = "COUNTERFOIL_CA")]
    pub ca: Option<PathBuf>,
    /// Allow sending the token over plain http to another machine
    #[arg(long, global = true)]
    pub plain_http: bool,
    /// Report in JSON, on failure too
    #[arg(long, global = true)]
    pub json: bool,
    /// Set by commands that run their own replicas, to which `COUNTERFOIL_TOKEN` does not apply.
    #[arg(skip)]
    ignores_environment: bool,
    /// Set for a step of a command that reports its own progress.
    #[arg(skip)]
    suppresses_notes: bool,
}

impl Settings {
    /// Quiet settings for the replica in `data_directory`, which ignore the environment.
    pub fn from_directory(data_directory: &Path) -> Self {
        Self { dir: Some(data_directory.into()), ignores_environment: true, suppresses_notes: true, ..Self::default() }
    }

    /// The same settings, with progress notes suppressed.
    pub fn to_quiet(&self) -> Self {
        Self { suppresses_notes: true, ..self.clone() }
    }

    /// Returns true if progress notes are suppressed.
    pub fn is_quiet(&self) -> bool {
        self.suppresses_notes || self.json
    }

    /// Prints a note to standard error, unless the settings are quiet.
    pub fn print_progress(&self, text: impl Display) {
        if !self.is_quiet() {
            output::print_note(text);
        }
    }

    /// Prints `report` with `--json`, and nothing otherwise.
    pub fn print_report(&self, report: &impl Serialize) -> CliResult {
        if self.json { output::print_json(report) } else { Ok(()) }
    }

    /// Returns `--dir`, or the default data directory.
    pub fn resolve_data_directory(&self) -> CliResult<PathBuf> {
        let get_default = || Some(dirs::data_local_dir()?.join("counterfoil"));
        self.dir.clone().or_else(get_default).ok_or_else(|| CliError::usage("there is no home directory; give --dir"))
    }

    /// Creates a client of the URLs in `--url`, or else of the local replica.
    pub fn create_client(&self) -> CliResult<Client> {
        Ok(self.create_client_builder()?.build_blocking()?)
    }

    /// Returns the builder of [`Settings::create_client`], from which an async client can be built.
    pub fn create_client_builder(&self) -> CliResult<ClientBuilder> {
        let builder = match &self.url {
            Some(urls) => ClientBuilder::new(urls),
            None => ClientBuilder::from_urls([self.wait_for_local_url()?]),
        };
        self.add_token(self.add_ca_bundle(builder)?)
    }

    /// Creates a client of one URL, which may contain commas.
    pub fn create_client_for_url(&self, url: &str) -> CliResult<Client> {
        let builder = self.add_ca_bundle(ClientBuilder::from_urls([url]))?;
        Ok(self.add_token(builder)?.build_blocking()?)
    }

    /// Creates a client of one URL that sends no token.
    pub fn create_anonymous_client(&self, url: &str) -> CliResult<Client> {
        Ok(self.add_ca_bundle(ClientBuilder::from_urls([url]))?.build_blocking()?)
    }

    /// Returns the same settings with only the local replica's URL, or `None` if `--url` does not include it.
    pub fn select_local_replica(&self) -> CliResult<Option<Self>> {
        let local_url = self.select_local_urls(&self.create_client_builder()?).pop();
        Ok(local_url.map(|url| Self { url: Some(url), ..self.clone() }))
    }

    /// Returns true if `url` is the local replica's URL, or a path under it.
    fn is_local_url(&self, url: &str) -> bool {
        let path = self.read_local_url().and_then(|local_url| url.strip_prefix(&local_url));
        path.is_some_and(|path| path.is_empty() || path.starts_with('/'))
    }

    /// Loads `--key`, or else the data directory's owner key if there is one.
    pub fn load_key(&self) -> CliResult<Option<SigningKey>> {
        self.find_key_file().map(|path| files::read_key(&path)).transpose()
    }

    /// Returns the path that [`Settings::load_key`] reads.
    pub fn find_key_file(&self) -> Option<PathBuf> {
        self.key.clone().or_else(|| self.find_data_file(OWNER_KEY_FILE))
    }

    /// Loads the key that signs requests and redemptions: `--key`, or else the data directory's.
    pub fn load_request_key(&self) -> CliResult<SigningKey> {
        let path = self.key.clone().or_else(|| self.find_data_file(REQUEST_KEY_FILE)).ok_or_else(|| {
            CliError::usage("give your request key with --key FILE; `counterfoil signer setup` creates a first one")
        })?;
        files::read_key(&path)
    }

    /// Loads a second owner's key from `path`, or else from the data directory unless `--key` was given.
    pub fn load_second_owner_key(&self, path: Option<&PathBuf>) -> CliResult<Option<SigningKey>> {
        let find_default = || self.find_data_file(SECOND_OWNER_KEY_FILE).filter(|_| self.key.is_none());
        path.cloned().or_else(find_default).map(|path| files::read_key(&path)).transpose()
    }

    /// Loads the pinned policy for offline use. It is an error if there is none.
    pub fn load_policy(&self) -> CliResult<Policy> {
        self.load_optional_policy()?.ok_or_else(|| {
            CliError::usage(
                "give the policy that you trust with --policy FILE; `counterfoil policy export` prints a cluster's",
            )
        })
    }

    /// Loads `--policy`, or else the data directory's policy if there is one.
    pub fn load_optional_policy(&self) -> CliResult<Option<Policy>> {
        let path = self.policy.clone().or_else(|| self.find_data_file(POLICY_FILE));
        path.map(|path| files::parse_file(&path)).transpose()
    }

    /// Loads `--policy`, or else the data directory's policy if one of `client`'s URLs, and so its cluster, is the local replica's.
    pub fn load_policy_for_client(&self, client: &Client) -> CliResult<Option<Policy>> {
        if self.policy.is_none() && !client.urls().any(|url| self.is_local_url(url)) {
            return Ok(None);
        }
        self.load_optional_policy()
    }

    /// Returns the path of `file_name` in the data directory, if that file exists.
    fn find_data_file(&self, file_name: &str) -> Option<PathBuf> {
        let path = self.resolve_data_directory().ok()?.join(file_name);
        path.is_file().then_some(path)
    }

    fn read_local_url(&self) -> Option<String> {
        let text = files::read_text(&self.find_data_file(URL_FILE)?).ok()?;
        Some(text.trim().into())
    }

    /// Reads the local replica's URL. One that has just started, as in `serve & append`, may not have written it yet.
    fn wait_for_local_url(&self) -> CliResult<String> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(URL_FILE_INITIAL_DELAY).with_max_times(URL_FILE_MAX_RETRIES);
        let read_url = || self.read_local_url().ok_or(());
        if let Ok(url) = read_url.retry(backoff).call() {
            return Ok(url);
        }
        let message = format!(
            "no replica has run in {}; start one with `counterfoil serve`, or name one with --url or --dir",
            self.resolve_data_directory()?.display()
        );
        Err(CliError::new(ExitKind::TryAgain, message))
    }

    fn select_local_urls(&self, builder: &ClientBuilder) -> Vec<String> {
        builder.urls().iter().filter(|url| self.is_local_url(url)).cloned().collect()
    }

    fn add_ca_bundle(&self, mut builder: ClientBuilder) -> CliResult<ClientBuilder> {
        if let Some(path) = &self.ca {
            return Ok(builder.ca_bundle(files::read_certificates(path)?));
        }
        if let Some(path) = self.find_data_file(CERTIFICATE_FILE) {
            for url in self.select_local_urls(&builder) {
                builder = builder.ca_bundle_for_url(&url, files::read_certificates(&path)?);
            }
        }
        Ok(builder)
    }

    fn add_token(&self, builder: ClientBuilder) -> CliResult<ClientBuilder> {
        let mut builder = builder.allow_plain_http(self.plain_http);
        if let Some(token) = self.load_explicit_token()? {
            return Ok(builder.token(token.trim()));
        }
        if let Some(path) = self.find_data_file(ADMIN_TOKEN_FILE) {
            for url in self.select_local_urls(&builder) {
                let token = Zeroizing::new(files::read_text(&path)?);
                builder = builder.token_for_url(&url, token.trim());
            }
        }
        Ok(builder)
    }

    /// Loads the token from `--token-file`, or else from `COUNTERFOIL_TOKEN`.
    fn load_explicit_token(&self) -> CliResult<Option<Zeroizing<String>>> {
        match &self.token_file {
            // The usual error would print the argument, which here is the secret.
            Some(path) if path.to_string_lossy().starts_with(TOKEN_PREFIX) => {
                Err(CliError::usage("--token-file takes a file; put the token itself in COUNTERFOIL_TOKEN"))
            }
            Some(path) => files::read_token(path).map(Some),
            None if self.ignores_environment => Ok(None),
            None => Ok(std::env::var("COUNTERFOIL_TOKEN").ok().filter(|token| !token.is_empty()).map(Zeroizing::new)),
        }
    }
}

/// Warns if `pinned` accepts proofs that the cluster's policy would not, and returns the difference.
///
/// The check is advisory, so it is skipped if the replica's policy cannot be fetched.
pub fn warn_if_policy_weaker(client: &Client, pinned: &Policy) -> Option<String> {
    let weakness = client.find_policy_weakness(pinned).ok()??;
    output::print_note(format_args!(
        "warning: your pinned policy is weaker than the cluster's: {weakness}. \
         Pin the one from `counterfoil policy export`."
    ));
    Some(weakness)
}
