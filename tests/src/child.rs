//! A child process that does not outlive the test that started it.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};

/// A child process that is killed when this value is dropped.
pub(crate) struct ChildGuard(Child);

impl ChildGuard {
    /// Starts `command`. Panics if it cannot be started.
    #[track_caller]
    pub(crate) fn spawn(command: &mut Command) -> Self {
        match command.spawn() {
            Ok(child) => Self(child),
            Err(error) => {
                panic!("cannot start {:?}: {error}; scripts/test installs what the tests run", command.get_program())
            }
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Reads the first line of standard output, which must be a pipe, and closes the pipe. Returns an empty string if
    /// the process exits without printing.
    pub(crate) fn read_first_line(&mut self) -> String {
        let stdout = self.0.stdout.take().expect("standard output is a pipe");
        BufReader::new(stdout).lines().next().and_then(Result::ok).unwrap_or_default()
    }

    /// Returns false once the process has exited. Its id may then belong to another process.
    pub(crate) fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }

    /// Sends `signal`. The process must not have been waited for.
    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("signal the child process");
    }

    /// Sends SIGTERM if the process is running, and waits for it to exit.
    pub(crate) fn terminate(&mut self) -> ExitStatus {
        if self.is_running() {
            self.send_signal(Signal::TERM);
        }
        self.0.wait().expect("wait for the child process")
    }

    /// Sends SIGKILL, and waits for the process to exit. Errors are ignored, because this also runs during a panic.
    pub(crate) fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Opens `path` for appending, so that it keeps the log of every run of a restarted process.
pub(crate) fn open_log_file(path: &Path) -> File {
    let result = File::options().create(true).append(true).open(path);
    result.unwrap_or_else(|error| panic!("cannot open {}: {error}", path.display()))
}
