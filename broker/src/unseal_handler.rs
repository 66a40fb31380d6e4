//! Handles the shares that shareholders submit on the unseal socket.

use counterfoil_verify::broker::{Status, Step};
use parking_lot::Mutex;

use crate::{
    connection::{Connection, MAX_CALL_BYTES},
    error::{Error, Result},
    executor::Executor,
    protocol::Reply,
    record::{Record, SEALED_CAVEAT},
    shares::{Share, ShareCollector, ShareProgress},
};

/// The state that the shareholders' connections share.
#[derive(Default)]
pub struct UnsealHandler {
    collector: Mutex<ShareCollector>,
}

impl UnsealHandler {
    /// Handles shares until the shareholder disconnects or the broker stops.
    pub async fn serve_connection(&self, executor: &Executor, mut connection: Connection) {
        let shutdown = &executor.authorizer.shutdown;
        while let Some(received) = shutdown.run_until_cancelled(connection.receive(MAX_CALL_BYTES)).await.flatten() {
            let result = match received {
                Ok(share) => self.handle_share(executor, share).await,
                Err(error) => Err(error.into()),
            };
            let Ok(()) = connection.send(&result.unwrap_or_else(Reply::from)).await else { return };
        }
    }

    /// Adds `share`. At the threshold it verifies the password, logs the holders, and only then unseals the database.
    async fn handle_share(&self, executor: &Executor, share: Share) -> Result<Reply> {
        let name = share.database.clone();
        let Some(database) = executor.databases.get(&name).filter(|database| database.is_sealed_tier()) else {
            return Err(Error::UnknownSealedDatabase { name });
        };
        if database.check_unsealed().is_ok() {
            return Ok(Reply::new(Status::Ok, format!("{name} is already unsealed")));
        }
        let progress = self.collector.lock().add_share(share)?;
        let (shareholders, password) = match progress {
            ShareProgress::Recovered { holders, password } => (holders, password),
            ShareProgress::Incomplete { holders, missing_count } => {
                let message =
                    format!("{name} has the shares of {}, and needs {missing_count} more", holders.join(", "));
                return Ok(Reply::new(Status::Waiting, message));
            }
        };
        database.verify_password(&password).await?;
        let record = Record {
            broker: executor.authorizer.broker_name.clone(),
            target: name.clone(),
            shareholders,
            caveat: Some(SEALED_CAVEAT.into()),
            ..Record::new(Step::Unsealed)
        };
        let id = executor.authorizer.journal.append_record(&record).await?;
        database.unseal(password);
        Ok(Reply { receipt: Some(id), ..Reply::new(Status::Ok, format!("{name} is unsealed. {SEALED_CAVEAT}")) })
    }
}
