//! Receipts and their ids.
//!
//! A receipt is a JSON object of at most 1 MiB and 64 levels, with no duplicate key. Its id is the SHA-256 of its
//! RFC 8785 form, except that a number which that form would round to another decimal value keeps its text.

mod canonical;
mod number;

use std::cell::RefCell;

use canonical::Canonicalizer;
pub use canonical::MAX_DEPTH;
pub use number::{Decimal, canonicalize_number};

use crate::{
    Hash,
    json::{JsonError, JsonErrorCause},
};

/// The maximum size of a receipt, without the whitespace around it.
pub const MAX_BYTES: usize = 1 << 20;

/// Validates the receipt `body` and returns its id.
pub fn id(body: &[u8]) -> Result<Hash, JsonError> {
    compute_id(body, false)
}

/// Validates `body` as a decision, which is a receipt with an `outcome`, and returns its id.
pub fn compute_decision_id(body: &[u8]) -> Result<Hash, JsonError> {
    compute_id(body, true)
}

/// Returns the canonical form of any JSON value. A receipt's id is the hash of this form.
pub fn canonicalize_json(json: &[u8]) -> Result<Vec<u8>, JsonError> {
    let mut canonicalizer = Canonicalizer::default();
    canonicalizer.write_document(json)?;
    Ok(canonicalizer.output)
}

/// Returns `body` without the JSON whitespace around it. These are the bytes that are logged.
pub fn trim_whitespace(body: &[u8]) -> &[u8] {
    let is_content = |byte: &u8| !matches!(byte, b' ' | b'\t' | b'\n' | b'\r');
    let start = body.iter().position(is_content).unwrap_or(0);
    let end = body.iter().rposition(is_content).map_or(0, |last| last + 1);
    &body[start..end]
}

fn compute_id(body: &[u8], requires_outcome: bool) -> Result<Hash, JsonError> {
    // Reusing the buffers avoids allocating for each receipt.
    thread_local!(static CANONICALIZER: RefCell<Canonicalizer> = RefCell::default());

    let reject = |cause| Err(JsonError { offset: 0, cause });
    let size = trim_whitespace(body).len();
    if size > MAX_BYTES {
        return reject(JsonErrorCause::TooLarge(size));
    }
    CANONICALIZER.with_borrow_mut(|canonicalizer| {
        canonicalizer.write_document(body)?;
        if !canonicalizer.output.starts_with(b"{") {
            return reject(JsonErrorCause::NotAnObject);
        }
        if requires_outcome && !canonicalizer.has_outcome {
            return reject(JsonErrorCause::MissingOutcome);
        }
        Ok(Hash::digest(&canonicalizer.output))
    })
}
