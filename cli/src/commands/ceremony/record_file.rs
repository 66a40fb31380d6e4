//! The `.ceremony` file that the coordinator and the witness exchange.

use std::path::Path;

use counterfoil_client::owner::CeremonyRecord;

use crate::{
    error::{CliResult, Context},
    proposal::read_record,
};

/// Reads a ceremony's record. With `expected_shard`, a record of any other shard is refused.
pub fn read_ceremony_record(path: &Path, expected_shard: Option<&str>) -> CliResult<CeremonyRecord> {
    let ceremony = CeremonyRecord::from_record(read_record(path)?).context(path.display())?;
    if let Some(shard) = expected_shard {
        ceremony.require_shard(shard).context(path.display())?;
    }
    Ok(ceremony)
}
