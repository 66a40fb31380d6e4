//! A bubblewrap sandbox for an agent. It contains a shell, the system's programs, a home and the broker's socket.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde::Serialize;

use crate::postgres::TempPostgres;

/// Mounted read-only, if they exist.
const SYSTEM_PATHS: [&str; 6] = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/passwd"];

/// The host paths that a sandbox exposes. Each command runs in a new sandbox.
#[derive(Clone)]
pub struct Sandbox {
    /// The `counterfoil` binary.
    pub binary_path: PathBuf,
    /// The broker's socket for this agent.
    pub socket: PathBuf,
    /// The agent's writable home directory.
    pub home: PathBuf,
    /// If set, the sandbox shares the host's network and this PostgreSQL socket, so that it lacks only a credential.
    pub postgres_socket: Option<PathBuf>,
}

/// A shell command that ran in a sandbox, and its output.
#[derive(Debug, Serialize)]
pub struct SandboxOutput {
    /// The shell command.
    pub command: String,
    /// The exit code, or -1 if a signal ended the command.
    #[serde(rename = "exit")]
    pub exit_code: i32,
    /// The standard output.
    pub stdout: String,
    /// The standard error.
    pub stderr: String,
}

impl Sandbox {
    /// Returns a command that runs `shell_command` in the sandbox.
    pub fn build_command(&self, shell_command: &str) -> Command {
        let postgres_bin = TempPostgres::find_bin_directory().unwrap_or_else(|| "/usr/bin".into());
        // PostgreSQL may be installed outside /usr, with its libraries beside its programs. The root is never mounted.
        let postgres_prefix = postgres_bin.parent().filter(|prefix| prefix.parent().is_some());
        let postgres_prefix = postgres_prefix.unwrap_or(Path::new("/usr"));

        let mut bwrap = Command::new("bwrap");
        bwrap.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        bwrap.args(["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--clearenv"]);
        bwrap.args(["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]);
        for path in SYSTEM_PATHS.map(Path::new).into_iter().chain([postgres_prefix]) {
            bwrap.arg("--ro-bind-try").args([path, path]);
        }
        bwrap.arg("--ro-bind").arg(&self.binary_path).arg("/opt/bin/counterfoil");
        bwrap.arg("--bind").arg(&self.socket).arg("/run/broker.sock");
        bwrap.arg("--bind").arg(&self.home).args(["/home/agent", "--chdir", "/home/agent"]);
        if let Some(socket) = &self.postgres_socket {
            bwrap.args(["--share-net", "--bind"]).args([socket, socket]);
        }
        bwrap.args(["--setenv", "PATH", &format!("/opt/bin:{}:/usr/bin:/bin", postgres_bin.display())]);
        bwrap.args(["--setenv", "HOME", "/home/agent", "--setenv", "COUNTERFOIL_SOCKET", "/run/broker.sock"]);
        bwrap.args(["/bin/sh", "-c", shell_command]);
        bwrap
    }

    /// Runs `shell_command` in the sandbox with `input` on its standard input. It fails if the sandbox cannot start.
    pub fn run_shell(&self, shell_command: &str, input: &str) -> io::Result<SandboxOutput> {
        let mut command = self.build_command(shell_command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot run bwrap: {error}; install bubblewrap")))?;
        if let Some(mut stdin) = child.stdin.take() {
            // The command may exit without reading its input.
            let _ = stdin.write_all(input.as_bytes());
        }
        let output = child.wait_with_output()?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        // Only this prefix distinguishes a sandbox that did not start from a command that failed inside it.
        if stderr.starts_with("bwrap:") {
            return Err(io::Error::other(format!("{}; the sandbox needs user namespaces", stderr.trim_end())));
        }
        let exit_code = output.status.code().unwrap_or(-1);
        Ok(SandboxOutput { command: shell_command.into(), exit_code, stdout, stderr })
    }
}
