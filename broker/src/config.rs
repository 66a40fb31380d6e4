//! `broker.toml`: one broker's name, its agents' sockets and its databases.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use counterfoil_shard::{DEFAULT_PURPOSE, DEFAULT_SHARD};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::{
    format_version::FormatVersion,
    name::{InvalidName, validate_name},
    rules::{Rules, RulesError, ScopeEntry},
    toml_file::{TomlError, deserialize_duration, parse_toml},
};

const MAX_SOCKET_MODE: u32 = 0o777;
const MAX_POOL_SIZE: usize = 1000;

/// Reads a text file. The message of its error must name the file.
pub type FileReader<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

/// The contents of `broker.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: FormatVersion,
    /// Brokers that run at the same time must have different names.
    pub name: String,
    #[serde(rename = "rules", default = "default_rules_file")]
    rules_file: PathBuf,
    /// The shard that mints the broker's capabilities.
    #[serde(default = "default_shard")]
    pub(crate) shard: String,
    /// The purpose under which the shard mints them.
    #[serde(default = "default_purpose")]
    pub(crate) purpose: String,
    /// Socket paths by agent name. Any process that can open a socket acts as its agent.
    #[serde(rename = "agents")]
    pub agent_sockets: BTreeMap<String, PathBuf>,
    /// The file permissions of the agents' sockets.
    #[serde(default = "default_socket_mode")]
    pub(crate) socket_mode: u32,
    /// The socket on which shareholders submit their shares.
    #[serde(default = "default_unseal_socket")]
    pub unseal_socket: PathBuf,
    #[serde(default)]
    pub(crate) databases: BTreeMap<String, DatabaseConfig>,
}

/// One table under `[databases]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DatabaseConfig {
    /// A host name, an IP address, or the directory of PostgreSQL's socket.
    pub(crate) host: String,
    #[serde(default = "default_port")]
    pub(crate) port: u16,
    pub(crate) dbname: String,
    /// The provisioner, or the sealed login.
    #[serde(default = "default_user")]
    pub user: String,
    /// The file with the password of `user`. It is set unless the database is sealed.
    pub password_file: Option<PathBuf>,
    /// Whether `user` is a login that cannot be leased, whose password is split into shares.
    #[serde(default)]
    pub(crate) sealed: bool,
    pub(crate) tls: Option<bool>,
    #[serde(rename = "ca")]
    pub(crate) ca_file: Option<PathBuf>,
    /// The most pooled connections for each scope.
    #[serde(default = "default_pool_size")]
    pub(crate) pool_size: usize,
    /// How long a pooled login is used before it is replaced.
    #[serde(rename = "rotate", default = "default_rotation_interval", deserialize_with = "deserialize_duration")]
    pub(crate) rotation_interval: Duration,
}

/// Why the configuration, or a file that it names, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// The [`FileReader`] failed.
    #[error(transparent)]
    Read(io::Error),
    #[error("{}: {source}", .path.display())]
    InvalidFile { path: PathBuf, source: Box<ConfigDefect> },
    #[error("the configuration has no database {name}; its databases are: {}", .known_names.join(", "))]
    UnknownDatabase { name: String, known_names: Vec<String> },
    #[error("{} holds no password; `counterfoil broker install` writes one if the file is missing", .path.display())]
    MissingPassword { path: PathBuf },
}

/// What is wrong with `broker.toml`, or with the rules file that it names.
#[derive(Debug, thiserror::Error)]
pub enum ConfigDefect {
    #[error(transparent)]
    Toml(#[from] TomlError),
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Rules(#[from] RulesError),
    #[error("[agents] must name at least one socket")]
    NoAgents,
    #[error("socket_mode is {mode}, which is over {MAX_SOCKET_MODE:#o}; write it in octal, such as 0o660")]
    SocketMode { mode: u32 },
    #[error("database {database} must have either password_file or sealed = true")]
    PasswordSource { database: String },
    #[error("database {database} has both ca and tls = false; remove one")]
    CaWithoutTls { database: String },
    #[error("database {database} has pool_size = {pool_size}, expected 1 to {MAX_POOL_SIZE}")]
    PoolSize { database: String, pool_size: usize },
    #[error("scope {database}/{scope}: the broker's configuration has no database {database}")]
    ScopeWithoutDatabase { database: String, scope: String },
    #[error("scope {database}/{scope}: a sealed database has only one login; remove role and own_role")]
    SealedScopeWithRole { database: String, scope: String },
    #[error("scope {database}/{scope} has no role; name the role whose grants it has, with `role`")]
    ScopeWithoutRole { database: String, scope: String },
}

impl ConfigError {
    fn from_defect(path: &Path, defect: impl Into<ConfigDefect>) -> Self {
        Self::InvalidFile { path: path.into(), source: Box::new(defect.into()) }
    }
}

impl Config {
    /// Reads and validates the file at `path`. The paths in it are resolved against its directory.
    pub fn load(path: &Path, read_file: FileReader) -> Result<Self, ConfigError> {
        let text = read_file(path).map_err(ConfigError::Read)?;
        let mut config: Self = parse_toml(&text).map_err(|error| ConfigError::from_defect(path, error))?;
        config.resolve_paths(path.parent().unwrap_or(Path::new("")));
        config.validate().map_err(|defect| ConfigError::from_defect(path, defect))?;
        Ok(config)
    }

    /// Reads the rules file, and checks that each of its scopes fits its database.
    pub fn load_rules(&self, read_file: FileReader) -> Result<Rules, ConfigError> {
        let path = &self.rules_file;
        let text = read_file(path).map_err(ConfigError::Read)?;
        let rules = Rules::parse(&text).map_err(|error| ConfigError::from_defect(path, error))?;
        for entry in rules.iter_scopes() {
            self.validate_scope(entry).map_err(|defect| ConfigError::from_defect(path, defect))?;
        }
        Ok(rules)
    }

    /// Returns the database with this `name`.
    pub fn get_database(&self, name: &str) -> Result<&DatabaseConfig, ConfigError> {
        self.databases.get(name).ok_or_else(|| ConfigError::UnknownDatabase {
            name: name.into(),
            known_names: self.databases.keys().cloned().collect(),
        })
    }

    /// Iterates over the names of the sealed databases.
    pub fn iter_sealed_databases(&self) -> impl Iterator<Item = &str> {
        self.databases.iter().filter(|(_, database)| database.sealed).map(|(name, _)| name.as_str())
    }

    fn resolve_paths(&mut self, directory: &Path) {
        let mut paths = vec![&mut self.rules_file, &mut self.unseal_socket];
        paths.extend(self.agent_sockets.values_mut());
        for database in self.databases.values_mut() {
            paths.extend(&mut database.password_file);
            paths.extend(&mut database.ca_file);
        }
        for path in paths {
            *path = directory.join(&*path);
        }
    }

    fn validate(&self) -> Result<(), ConfigDefect> {
        validate_name(&self.name)?;
        for name in self.agent_sockets.keys().chain(self.databases.keys()) {
            validate_name(name)?;
        }
        if self.agent_sockets.is_empty() {
            return Err(ConfigDefect::NoAgents);
        }
        if self.socket_mode > MAX_SOCKET_MODE {
            return Err(ConfigDefect::SocketMode { mode: self.socket_mode });
        }
        self.databases.iter().try_for_each(|(name, database)| database.validate(name))
    }

    fn validate_scope(&self, entry: ScopeEntry) -> Result<(), ConfigDefect> {
        let database = entry.database.to_owned();
        let scope = entry.name.to_owned();
        let has_role = entry.scope.role.is_some();
        match self.databases.get(entry.database) {
            None => Err(ConfigDefect::ScopeWithoutDatabase { database, scope }),
            Some(config) if config.sealed && (has_role || entry.scope.own_role) => {
                Err(ConfigDefect::SealedScopeWithRole { database, scope })
            }
            Some(config) if !config.sealed && !has_role => Err(ConfigDefect::ScopeWithoutRole { database, scope }),
            Some(_) => Ok(()),
        }
    }
}

impl DatabaseConfig {
    /// Reads `password_file`. Returns `None` for a sealed database.
    pub fn read_password(&self, read_file: FileReader) -> Result<Option<Zeroizing<String>>, ConfigError> {
        let Some(path) = &self.password_file else { return Ok(None) };
        if !path.exists() {
            return Err(ConfigError::MissingPassword { path: path.clone() });
        }
        let text = Zeroizing::new(read_file(path).map_err(ConfigError::Read)?);
        let password = parse_password(&text);
        if password.is_empty() {
            return Err(ConfigError::MissingPassword { path: path.clone() });
        }
        Ok(Some(password))
    }

    fn validate(&self, name: &str) -> Result<(), ConfigDefect> {
        if self.sealed == self.password_file.is_some() {
            return Err(ConfigDefect::PasswordSource { database: name.into() });
        }
        if self.ca_file.is_some() && self.tls == Some(false) {
            return Err(ConfigDefect::CaWithoutTls { database: name.into() });
        }
        if !(1..=MAX_POOL_SIZE).contains(&self.pool_size) {
            return Err(ConfigDefect::PoolSize { database: name.into(), pool_size: self.pool_size });
        }
        Ok(())
    }
}

/// Returns the password in a file's `text`, without blank lines. Spaces on the password's own line are part of it.
pub fn parse_password(text: &str) -> Zeroizing<String> {
    let lines: Vec<_> = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect();
    lines.join("\n").into()
}

fn default_rules_file() -> PathBuf {
    "rules.toml".into()
}

fn default_shard() -> String {
    DEFAULT_SHARD.into()
}

fn default_purpose() -> String {
    DEFAULT_PURPOSE.into()
}

fn default_socket_mode() -> u32 {
    0o660
}

fn default_unseal_socket() -> PathBuf {
    "unseal.sock".into()
}

fn default_port() -> u16 {
    5432
}

fn default_user() -> String {
    "counterfoil_provisioner".into()
}

fn default_pool_size() -> usize {
    16
}

fn default_rotation_interval() -> Duration {
    Duration::from_mins(5)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFIX: &str = "version = 1\nname = 'a'\nagents.b = 'b.sock'\n[databases.shop]\nhost = 'h'\ndbname = 'd'\n";

    fn load_config(database_settings: &str) -> Result<Config, ConfigError> {
        Config::load(Path::new("/etc/broker/broker.toml"), &|_| Ok(format!("{PREFIX}{database_settings}")))
    }

    fn expect_defect<T>(result: Result<T, ConfigError>) -> ConfigDefect {
        let Err(ConfigError::InvalidFile { source, .. }) = result else { panic!("expected an invalid file") };
        *source
    }

    #[test]
    fn paths_are_relative_to_the_file() {
        let config = load_config("password_file = 'password'\nca = '/ca.pem'").unwrap();
        let database = config.get_database("shop").unwrap();
        assert_eq!(config.agent_sockets["b"], Path::new("/etc/broker/b.sock"));
        assert_eq!(database.password_file.as_deref(), Some(Path::new("/etc/broker/password")));
        assert_eq!(database.ca_file.as_deref(), Some(Path::new("/ca.pem")));
    }

    #[test]
    fn contradictory_database_settings_are_rejected() {
        let find_defect = |settings| expect_defect(load_config(settings));
        assert!(matches!(find_defect(""), ConfigDefect::PasswordSource { .. }));
        assert!(matches!(find_defect("sealed = true\npassword_file = 'p'"), ConfigDefect::PasswordSource { .. }));
        assert!(matches!(find_defect("sealed = true\nca = 'c'\ntls = false"), ConfigDefect::CaWithoutTls { .. }));
        assert!(matches!(find_defect("sealed = true\npool_size = 0"), ConfigDefect::PoolSize { .. }));
    }

    #[test]
    fn a_misplaced_password_is_not_quoted() {
        let defect = expect_defect(load_config("password = 'hunter2'"));
        assert!(matches!(defect, ConfigDefect::Toml(TomlError { line_number: 7, .. })));
        assert!(!format!("{defect} {defect:?}").contains("hunter2"));
    }

    #[test]
    fn a_scope_must_fit_its_database() {
        let find_defect = |settings, scope| {
            expect_defect(load_config(settings).unwrap().load_rules(&|_| Ok(format!("version = 1\nscopes.{scope}"))))
        };
        assert!(matches!(find_defect("sealed = true", "other.a = {}"), ConfigDefect::ScopeWithoutDatabase { .. }));
        assert!(matches!(find_defect("sealed = true", "shop.a.role = 'r'"), ConfigDefect::SealedScopeWithRole { .. }));
        assert!(matches!(find_defect("password_file = 'p'", "shop.a = {}"), ConfigDefect::ScopeWithoutRole { .. }));
    }

    #[test]
    fn a_password_keeps_its_spaces_and_loses_blank_lines() {
        assert_eq!(*parse_password("\r\n pass word \r\n  \n"), " pass word ");
    }
}
