//! Listening on a Unix socket, with a limit on open connections.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use counterfoil_verify::broker::Status;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    connection::Connection,
    error::{Error, Result},
    protocol::Reply,
};

const MAX_CONNECTIONS: usize = 256;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A listening socket. Dropping it removes the socket's file.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    connection_permits: Arc<Semaphore>,
}

impl Listener {
    /// Listens on `path` with the permissions `mode`. It fails if another process is listening there.
    pub async fn bind(path: &Path, mode: u32) -> Result<Self> {
        let is_in_use = UnixStream::connect(path).await.is_ok();
        if is_in_use {
            return Err(Error::SocketInUse { path: path.into() });
        }
        let socket = create_socket(path, mode).map_err(|source| Error::Listen { path: path.into(), source })?;
        Ok(Self { socket, path: path.into(), connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)) })
    }

    /// Returns the next connection, and a permit to hold until it is closed. Connections over the limit are rejected.
    pub async fn accept(&self) -> (Connection, OwnedSemaphorePermit) {
        loop {
            let mut connection = match self.socket.accept().await {
                Ok((stream, _)) => Connection::new(stream),
                Err(error) => {
                    tracing::warn!("cannot accept a connection on {}: {error}", self.path.display());
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            if let Ok(permit) = self.connection_permits.clone().try_acquire_owned() {
                return (connection, permit);
            }
            let message = format!("this socket has {MAX_CONNECTIONS} connections open, which is the limit; close some");
            let _ = connection.send(&Reply::new(Status::NotRun, message)).await;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Binds `path`, replacing a stale socket but no other kind of file.
fn create_socket(path: &Path, mode: u32) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    let socket = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(socket)
}
