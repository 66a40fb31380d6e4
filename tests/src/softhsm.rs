//! A SoftHSM token in a temporary directory.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;

use crate::process::{CommandOutput, ReplicaProcess, build_cli_command};

const MODULE_PATH: &str = "/usr/lib/softhsm/libsofthsm2.so";
const TOKEN_LABEL: &str = "test";
const CONFIG_FILE: &str = "softhsm2.conf";
const PIN_FILE: &str = "pin";
/// The token's user PIN.
pub const PIN: &str = "7712-user-pin";

/// The directory that holds the token, its configuration file and its PIN file.
pub struct SoftHsm(pub TempDir);

impl SoftHsm {
    /// Initializes an empty token.
    pub fn start() -> Self {
        let temp_directory = tempfile::tempdir().expect("create a temporary directory");
        let token_directory = temp_directory.path().join("tokens");
        fs::create_dir(&token_directory).expect("create the token directory");
        let config_path = temp_directory.path().join(CONFIG_FILE);
        let config = format!("directories.tokendir = {}\nlog.level = ERROR\n", token_directory.display());
        fs::write(&config_path, config).expect("write SoftHSM's configuration");
        fs::write(temp_directory.path().join(PIN_FILE), format!("{PIN}\n")).expect("write the PIN file");

        let mut command = Command::new("softhsm2-util");
        command.env("SOFTHSM2_CONF", config_path);
        command.args(["--init-token", "--free", "--label", TOKEN_LABEL, "--pin", PIN, "--so-pin", "0000-officer"]);
        CommandOutput::capture(&mut command).expect_success();
        Self(temp_directory)
    }

    /// Starts a replica that can use the token.
    pub fn start_replica(&self, data_directory: &Path, listen_address: &str, flags: &[&str]) -> ReplicaProcess {
        let mut command = build_cli_command();
        command.env("SOFTHSM2_CONF", self.0.path().join(CONFIG_FILE));
        let pin_path = self.0.path().join(PIN_FILE).display().to_string();
        let token_flags =
            ["--pkcs11-module", MODULE_PATH, "--pkcs11-token", TOKEN_LABEL, "--pkcs11-pin-file", &pin_path];
        ReplicaProcess::start_with(command, data_directory, listen_address, &[flags, &token_flags].concat())
    }
}
