//! The flags of `serve` that configure shards' fences and key stores. Secrets are passed in files.

use std::path::PathBuf;

use counterfoil_mint::{EtcdConfig, Pkcs11Config, ShardServiceConfig};

use crate::{error::CliResult, files};

#[derive(clap::Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardBackendArgs {
    /// The client URLs of an etcd cluster. New shards then have standbys that take over automatically
    #[arg(long, value_name = "URL,…", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Trust only this PEM certificate or CA for etcd
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// Present this PEM client certificate to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// A file that contains that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// The PKCS#11 library of a token that holds keys
    #[arg(long, value_name = "FILE", requires_all = ["pkcs11_token", "pkcs11_pin_file"])]
    pkcs11_module: Option<PathBuf>,
    /// That token's label
    #[arg(long, value_name = "LABEL", requires = "pkcs11_module")]
    pkcs11_token: Option<String>,
    /// A file that contains its user PIN
    #[arg(long, value_name = "FILE", requires = "pkcs11_module")]
    pkcs11_pin_file: Option<PathBuf>,
}

impl ShardBackendArgs {
    /// Reads the files that the flags name.
    pub fn into_config(self) -> CliResult<ShardServiceConfig> {
        let read_certificates = |path: Option<PathBuf>| path.map(|path| files::read_certificates(&path)).transpose();
        let read_secret = |path: Option<PathBuf>| path.map(|path| files::read_secret(&path)).transpose();
        let etcd = EtcdConfig {
            endpoints: self.etcd,
            ca_pem: read_certificates(self.etcd_ca)?,
            client_identity: read_certificates(self.etcd_cert)?.zip(read_secret(self.etcd_key)?),
            credentials: self.etcd_user.zip(read_secret(self.etcd_password_file)?),
        };
        // A path must be readable now. A bare file name is left to the dynamic loader's search.
        if let Some(module_path) = self.pkcs11_module.as_ref().filter(|path| path.components().count() > 1) {
            files::open_input(module_path)?;
        }
        let pkcs11 = match (self.pkcs11_module, self.pkcs11_token, read_secret(self.pkcs11_pin_file)?) {
            (Some(module_path), Some(token_label), Some(pin)) => Some(Pkcs11Config { module_path, token_label, pin }),
            _ => None,
        };
        Ok(ShardServiceConfig { etcd: Some(etcd).filter(|etcd| !etcd.endpoints.is_empty()), pkcs11 })
    }
}
