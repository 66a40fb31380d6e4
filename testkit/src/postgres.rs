//! A temporary PostgreSQL server that requires SCRAM. It listens on a free loopback port, and on a socket in its own
//! directory.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    net::TcpListener,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::{NamedTempFile, TempDir};

const SUPERUSER: &str = "postgres";
/// The user and group id of `nobody`. PostgreSQL refuses to run as root, so under root it runs with this id.
const NOBODY_ID: u32 = 65_534;
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A PostgreSQL server in a temporary directory. Dropping it stops the server and deletes the directory.
pub struct TempPostgres {
    /// The TCP port on 127.0.0.1.
    pub port: u16,
    /// The password of the superuser `postgres`.
    pub password: String,
    bin_directory: PathBuf,
    settings: Vec<String>,
    process: Option<Child>,
    directory: TempDir,
}

impl TempPostgres {
    /// Returns the directory of PostgreSQL's programs: the first on `PATH`, or else the newest that Debian installed.
    pub fn find_bin_directory() -> Option<PathBuf> {
        let mut debian_versions: Vec<_> = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().collect();
        debian_versions.sort_by_key(|version| version.file_name());
        let debian_directories = debian_versions.iter().rev().map(|version| version.path().join("bin"));
        let search_path = env::var_os("PATH").unwrap_or_default();
        let mut candidates = env::split_paths(&search_path).chain(debian_directories);
        // The `initdb` on `PATH` may be a symbolic link into the real directory.
        let initdb = candidates.find_map(|directory| directory.join("initdb").canonicalize().ok())?;
        initdb.parent().map(Path::to_path_buf)
    }

    /// Creates a database cluster and starts its server. Each of `settings` has the form `fsync=off`.
    pub fn start(settings: &[&str]) -> io::Result<Self> {
        let bin_directory = Self::find_bin_directory().ok_or_else(|| {
            io::Error::other("PostgreSQL is not installed: initdb is not on PATH; on Debian, install postgresql")
        })?;
        let mut postgres = Self {
            port: 0,
            password: format!("{:032x}", rand::random::<u128>()),
            bin_directory,
            settings: settings.iter().map(|setting| (*setting).into()).collect(),
            process: None,
            directory: tempfile::tempdir()?,
        };
        chown_to_server_user(postgres.directory())?;
        postgres.add_file("password", &postgres.password)?;
        let mut initdb = postgres.build_server_command("initdb");
        initdb.args(["--username", SUPERUSER, "--auth=scram-sha-256", "--pwfile=password"]);
        initdb.args(["--encoding=UTF8", "--no-locale", "--no-sync", "data"]);
        run_with_input(&mut initdb, &[])?;

        // Another process may bind the chosen port before the server does, so a failed start is retried.
        let start_on_free_port = || {
            postgres.port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            postgres.start_server()
        };
        start_on_free_port.retry(ConstantBuilder::new().with_delay(Duration::ZERO)).call()?;
        Ok(postgres)
    }

    /// Starts the stopped server on [`Self::port`], and waits until it accepts connections.
    pub fn start_server(&mut self) -> io::Result<()> {
        let log_file = File::options().create(true).append(true).open(self.directory().join("log"))?;
        let mut command = self.build_server_command("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &self.port.to_string(), "-k"]).arg(self.directory());
        command.args(self.settings.iter().flat_map(|setting| ["-c", setting]));
        let mut process = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_file).spawn()?;

        // After a crash, the file still describes the earlier process, so its first line must be the new process id.
        let pid_file = self.directory().join("data/postmaster.pid");
        let pid_line = format!("{}\n", process.id());
        let is_ready = |contents: String| contents.starts_with(&pid_line) && contents.contains("\nready");
        while !fs::read_to_string(&pid_file).is_ok_and(is_ready) {
            if let Some(status) = process.try_wait()? {
                return Err(io::Error::other(format!("PostgreSQL did not start ({status}): {}", self.read_log())));
            }
            thread::sleep(READINESS_POLL_INTERVAL);
        }
        self.process = Some(process);
        Ok(())
    }

    /// Stops the server with an immediate shutdown, so that its next start runs crash recovery.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = kill_process(Pid::from_child(&process), Signal::QUIT);
            let _ = process.wait();
        }
    }

    /// The directory that holds the server's socket, log and data.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns everything that the server has logged.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory().join("log")).unwrap_or_default()).into()
    }

    /// Writes a file that only the server's user can read, such as a TLS key, and returns its path.
    pub fn add_file(&self, name: &str, contents: &str) -> io::Result<PathBuf> {
        let mut file = NamedTempFile::new_in(self.directory())?;
        file.write_all(contents.as_bytes())?;
        let path = self.directory().join(name);
        file.persist(&path)?;
        chown_to_server_user(&path)?;
        Ok(path)
    }

    /// The path of this installation's `psql`.
    pub fn psql_path(&self) -> PathBuf {
        self.bin_directory.join("psql")
    }

    /// Returns a `psql` command for the superuser and the database `postgres`. It prints bare values, and stops at the
    /// first error.
    pub fn build_psql_command(&self) -> Command {
        let mut psql = Command::new(self.psql_path());
        psql.env_clear().env("PGHOST", self.directory()).env("PGPORT", self.port.to_string());
        psql.env("PGUSER", SUPERUSER).env("PGPASSWORD", &self.password);
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1"]);
        psql
    }

    /// Runs `script` as the superuser, and returns its output.
    pub fn run_sql(&self, script: &str) -> io::Result<String> {
        run_with_input(&mut self.build_psql_command(), script.as_bytes())
    }

    /// Returns a command that runs one of PostgreSQL's programs as the server's user, in the server's directory.
    fn build_server_command(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin_directory.join(program));
        command.env_clear().current_dir(self.directory());
        if geteuid().is_root() {
            command.uid(NOBODY_ID).gid(NOBODY_ID);
        }
        command
    }
}

impl Drop for TempPostgres {
    fn drop(&mut self) {
        self.crash();
    }
}

fn chown_to_server_user(path: &Path) -> io::Result<()> {
    if geteuid().is_root() {
        chown(path, Some(NOBODY_ID), Some(NOBODY_ID))?;
    }
    Ok(())
}

/// Runs `command` with `input` on its standard input. Returns its standard output, or its standard error if it fails.
fn run_with_input(command: &mut Command, input: &[u8]) -> io::Result<String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let stdin = child.stdin.take();
    // A second thread writes the input, so that a full output pipe cannot cause a deadlock.
    let output = thread::scope(|scope| {
        if let Some(mut stdin) = stdin {
            scope.spawn(move || stdin.write_all(input));
        }
        child.wait_with_output()
    })?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}
