//! Checking a whole bundle, one line at a time.

use serde_json::Value;

use super::{EnvelopeSigner, EvidenceError};
use crate::{
    Policy,
    bundle::{BundleHeader, BundleMatch, BundleTrailer, BundleVerifier, VerifiedBundle},
    leaf::Time,
};

/// The start of the `format` of every version of a bundle.
const FORMAT_PREFIX: &str = "counterfoil/bundle/";

/// A bundle in which every line verifies.
#[derive(Debug)]
#[non_exhaustive]
pub struct BundleFinding {
    /// When the query was sent, according to the bundle's header. Nothing signs it.
    pub requested_at: Time,
    /// The query, the heads and the proved receipts.
    pub bundle: VerifiedBundle,
}

/// Verifies the bundle in `lines`. If `signer` is given, every receipt must be an envelope that it signed.
///
/// Returns `None` if the first line is not a bundle's. Blank lines are skipped, and one line is in memory at a time.
pub fn verify_bundle_lines<Line: AsRef<[u8]>, E: From<EvidenceError>>(
    policy: &Policy,
    lines: impl IntoIterator<Item = Result<Line, E>>,
    signer: Option<&dyn EnvelopeSigner>,
) -> Result<Option<BundleFinding>, E> {
    let mut numbered_lines = (1..).zip(lines);
    let Some((_, first_line)) = read_nonblank_line(&mut numbered_lines)? else { return Ok(None) };
    let Some(header) = parse_header(first_line.as_ref())? else { return Ok(None) };
    let mut verifier = policy.begin_bundle(&header).map_err(EvidenceError::from)?;

    let trailer = loop {
        let (line_number, line) = read_nonblank_line(&mut numbered_lines)?.ok_or(EvidenceError::TruncatedBundle)?;
        match serde_json::from_slice(line.as_ref()) {
            Ok(bundle_match) => verify_match(&mut verifier, &bundle_match, signer)
                .map_err(|error| EvidenceError::InvalidBundleMatch { line_number, cause: Box::new(error) })?,
            Err(cause) => match serde_json::from_slice::<BundleTrailer>(line.as_ref()) {
                Ok(trailer) => break trailer,
                Err(_) => return Err(EvidenceError::MalformedBundleLine { line_number, cause }.into()),
            },
        }
    };
    if let Some((line_number, _)) = read_nonblank_line(&mut numbered_lines)? {
        return Err(EvidenceError::LineAfterTrailer { line_number }.into());
    }
    let bundle = verifier.finish(&trailer).map_err(EvidenceError::from)?;
    Ok(Some(BundleFinding { requested_at: header.at, bundle }))
}

fn read_nonblank_line<Line: AsRef<[u8]>, E>(
    numbered_lines: &mut impl Iterator<Item = (u64, Result<Line, E>)>,
) -> Result<Option<(u64, Line)>, E> {
    for (line_number, line) in numbered_lines {
        let line = line?;
        if !line.as_ref().trim_ascii().is_empty() {
            return Ok(Some((line_number, line)));
        }
    }
    Ok(None)
}

/// Returns `None` unless `line` is a JSON object whose `format` names some version of a bundle.
fn parse_header(line: &[u8]) -> Result<Option<BundleHeader>, EvidenceError> {
    let json: Value = serde_json::from_slice(line).unwrap_or_default();
    if !json["format"].as_str().is_some_and(|format| format.starts_with(FORMAT_PREFIX)) {
        return Ok(None);
    }
    serde_json::from_slice(line).map(Some).map_err(EvidenceError::MalformedBundleHeader)
}

fn verify_match(
    verifier: &mut BundleVerifier,
    bundle_match: &BundleMatch,
    signer: Option<&dyn EnvelopeSigner>,
) -> Result<(), EvidenceError> {
    verifier.verify_match(bundle_match)?;
    match signer {
        Some(signer) => signer.verify_envelope(bundle_match.receipt.as_bytes()),
        None => Ok(()),
    }
}
