//! Everything that connects to PostgreSQL.
//!
//! An agent's statement or lease enters through `Database`, whose methods require a
//! [`Redeemed`](counterfoil_client::Redeemed) value. The submodules, from the lowest layer to the highest:
//!
//! | Module | Job |
//! |---|---|
//! | `timeout`, [`session`], `error` | the time limit, the wire protocol and the error type |
//! | [`server`] | connecting, TLS and logging in |
//! | `static_credential` | the long-lived login and its sessions |
//! | `install`, `provisioner` | installing and calling the functions of `install.sql` |
//! | `login`, `login_manager` | creating, pooling and dropping leased roles |
//! | `values`, `transaction` | running one statement and encoding its result |
//! | `database` | one configured database |

mod database;
mod error;
mod install;
mod login;
mod login_manager;
mod provisioner;
pub mod server;
pub mod session;
mod static_credential;
mod timeout;
mod transaction;
mod values;

pub(crate) use database::Database;
pub use error::PostgresError;
pub use install::build_install_script;
pub(crate) use provisioner::SweepMode;
pub(crate) use transaction::TransactionOutcome;
