//! Validating the receipts in a request body.

use std::ops::Range;

use counterfoil_api::{ErrorCode, MAX_REQUEST_RECEIPTS};
use counterfoil_log::ValidatedReceipt;
use counterfoil_verify::{Hash, json::JsonError, receipt};

use crate::problem::Problem;

/// The receipts in a bulk body, in order. The two vectors have the same length.
#[derive(Debug, Default)]
pub struct ReceiptIndex {
    pub ids: Vec<Hash>,
    /// The byte range of each receipt in the body.
    pub ranges: Vec<Range<u32>>,
}

/// Splits `body` at `separator`, skips blank parts, and validates each other part as a receipt of `kind`.
pub fn validate_bulk_body(body: &[u8], separator: u8, kind: &str) -> Result<ReceiptIndex, Problem> {
    let mut index = ReceiptIndex::default();
    let mut start = 0;
    for end in memchr::memchr_iter(separator, body).chain([body.len()]) {
        let json = &body[start..end];
        if !receipt::trim_whitespace(json).is_empty() {
            if index.ids.len() == MAX_REQUEST_RECEIPTS {
                let detail = format!("the request has over {MAX_REQUEST_RECEIPTS} receipts; send it in parts");
                return Err(Problem::too_large(detail));
            }
            let id = ValidatedReceipt::validate_json(kind, json)
                .map_err(|error| build_receipt_problem(body, start..end, error))?;
            index.ids.push(id);
            index.ranges.push(start as u32..end as u32);
        }
        start = end + 1;
    }
    Ok(index)
}

/// Converts the `error` of the receipt at `range` in `body` to a problem that names its line in `body`.
pub fn build_receipt_problem(body: &[u8], range: Range<usize>, mut error: JsonError) -> Problem {
    let is_too_large = receipt::trim_whitespace(&body[range.clone()]).len() > receipt::MAX_BYTES;
    let code = if is_too_large { ErrorCode::TooLarge } else { ErrorCode::InvalidReceipt };
    // The message gives the offset in the receipt, and the line is counted from the offset in the body.
    let problem = Problem::new(code, &error);
    error.offset += range.start;
    problem.with_line(1 + error.count_preceding_lines(body))
}

#[cfg(test)]
mod tests {
    use counterfoil_api::ProblemDocument;
    use counterfoil_verify::leaf::RECEIPT_KIND;

    use super::*;

    #[test]
    fn blank_lines_are_skipped() {
        let index = validate_bulk_body(b"{}\n \n{\"a\":1}\n", b'\n', RECEIPT_KIND).unwrap();
        assert_eq!(index.ranges, [0..2, 5..12]);
    }

    #[test]
    fn invalid_receipt_is_reported_at_its_line_in_the_body() {
        let problem = validate_bulk_body(b"\x1e{\n}\n\x1e{\n?}", 0x1e, RECEIPT_KIND).unwrap_err();
        let document = ProblemDocument::from(problem);
        assert_eq!(document.code, ErrorCode::InvalidReceipt);
        assert_eq!(document.line, Some(4));
    }
}
