//! Verifying a bundle from a reader.

use std::io::{self, BufRead, Read};

use counterfoil_verify::{
    Policy,
    evidence::{BundleFinding, EnvelopeSigner, verify_bundle_lines},
};

use crate::{Error, Result};

/// Bounds memory. A longer line is split, and then fails to parse.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Verifies a bundle of any size. If `signer` is given, every receipt must be an envelope that it signed.
///
/// Returns `None` if the first line of `reader` is not a bundle's.
pub fn verify_bundle(
    policy: &Policy,
    mut reader: impl BufRead,
    signer: Option<&dyn EnvelopeSigner>,
) -> Result<Option<BundleFinding>> {
    let lines = std::iter::from_fn(|| read_line(&mut reader).map_err(Error::Read).transpose());
    verify_bundle_lines(policy, lines, signer)
}

fn read_line(reader: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    let byte_count = reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    Ok((byte_count > 0).then_some(line))
}
