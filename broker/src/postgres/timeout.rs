//! The time limit on the broker's own operations in PostgreSQL.

use std::time::Duration;

/// Limit on connecting, on waiting for a login, and on each query that is not an agent's statement.
pub const OPERATION_TIMEOUT: Duration = Duration::from_secs(20);
