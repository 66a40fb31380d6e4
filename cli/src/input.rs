//! Splitting a stream into receipts. It may hold concatenated objects or arrays of objects, and may be gzipped.
//!
//! This module only finds where each object ends. `counterfoil_verify::receipt` decides whether it is a valid receipt.
//! The `input` fuzz target includes this file by path, with its own versions of `crate::error` and `crate::files`.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use counterfoil_log::ValidatedReceipt;
use counterfoil_verify::{
    Hash,
    json::{self, JsonError},
    leaf, receipt,
};
use flate2::bufread::MultiGzDecoder;

use crate::{
    error::{CliError, CliResult, Context},
    files,
};

const READ_BYTES: usize = 256 << 10;
/// An object that is still open at this length cannot be a receipt, even after CRLF is converted to LF.
const MAX_OBJECT_BYTES: usize = 2 * receipt::MAX_BYTES;
/// The first byte of a gzip stream.
const GZIP_MAGIC: u8 = 0x1f;
/// Precedes each object of a JSON text sequence (RFC 7464).
const RECORD_SEPARATOR: u8 = 0x1e;
const BOM: &[u8] = "\u{feff}".as_bytes();
/// The message for a NUL byte, which suggests UTF-16 without a byte order mark.
const NOT_TEXT_MESSAGE: &str = "the input is not UTF-8 text, nor UTF-16 with a byte order mark";

/// Reads a file that must contain exactly one receipt.
pub fn read_single_receipt(path: &Path) -> CliResult<Vec<u8>> {
    let mut reader = ReceiptReader::new(path, files::open_input(path)?, leaf::RECEIPT_KIND)?;
    let mut receipts = Vec::new();
    let mut has_more = true;
    while has_more && receipts.len() < 2 {
        has_more = reader.read_receipts(&mut |_, json| receipts.push(json.to_vec()))?;
    }
    match <[_; 1]>::try_from(receipts) {
        Ok([json]) => Ok(json),
        Err(_) => Err(CliError::usage("the input must contain exactly one receipt").context(&reader.source_name)),
    }
}

/// An incremental reader of receipts. It yields the same receipts however its source divides the input into reads.
pub struct ReceiptReader {
    source: Box<dyn Read>,
    source_name: String,
    /// The kind of entry as which each object is validated.
    kind: &'static str,
    /// Input that has been read and not yet consumed.
    buffer: Vec<u8>,
    /// The number of the line on which `buffer` starts.
    first_line_number: u64,
    expected: Expected,
    scanner: ObjectScanner,
}

/// What may come next, outside any object.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    /// The top level, outside any array.
    ObjectOrArray,
    /// After `[`.
    ElementOrArrayEnd,
    /// After a comma.
    Element,
    /// After an element.
    CommaOrArrayEnd,
}

impl ReceiptReader {
    /// Creates a reader of `source`. `path` is used in errors. It blocks on a first read, to detect gzip.
    pub fn new(path: &Path, source: impl Read + 'static, kind: &'static str) -> CliResult<Self> {
        let source_name = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
        let mut source = BufReader::with_capacity(READ_BYTES, source);
        let source: Box<dyn Read> = match source.fill_buf().context(&source_name)? {
            [GZIP_MAGIC, ..] => Box::new(files::decode_to_utf8(MultiGzDecoder::new(source))),
            _ => Box::new(files::decode_to_utf8(source)),
        };
        Ok(Self {
            source,
            source_name,
            kind,
            buffer: Vec::new(),
            first_line_number: 1,
            expected: Expected::ObjectOrArray,
            scanner: ObjectScanner::default(),
        })
    }

    /// Reads from the source once, and passes the id and JSON of each receipt that this completes to `on_receipt`.
    ///
    /// Returns false at the end of the input. After an error, the reader must not be used again.
    pub fn read_receipts(&mut self, on_receipt: &mut dyn FnMut(Hash, &[u8])) -> CliResult<bool> {
        let is_at_end = self.fill_buffer()? == 0;
        let mut offset = 0;
        while let Some(length) = self.consume_token(offset, is_at_end, on_receipt)? {
            offset += length;
        }
        if is_at_end && self.expected != Expected::ObjectOrArray {
            return Err(self.build_error(offset, "the input ends before its array is closed with ']'"));
        }
        self.first_line_number = self.compute_line_number(offset);
        self.buffer.drain(..offset);
        Ok(!is_at_end)
    }

    /// Appends one read to the buffer, and returns its length.
    fn fill_buffer(&mut self) -> CliResult<usize> {
        let old_length = self.buffer.len();
        self.buffer.resize(old_length + READ_BYTES, 0);
        let outcome = self.source.read(&mut self.buffer[old_length..]);
        let byte_count = outcome.context(format_args!("{}, line {}", self.source_name, self.first_line_number))?;
        self.buffer.truncate(old_length + byte_count);
        Ok(byte_count)
    }

    /// Consumes the whitespace, punctuation or object at `offset`. Returns its length, or `None` if it needs more input.
    fn consume_token(
        &mut self,
        offset: usize,
        is_at_end: bool,
        on_receipt: &mut dyn FnMut(Hash, &[u8]),
    ) -> CliResult<Option<usize>> {
        let remaining = &self.buffer[offset..];
        let Some(&byte) = remaining.first() else { return Ok(None) };
        self.expected = match (byte, self.expected) {
            (b' ' | b'\t' | b'\r' | b'\n' | RECORD_SEPARATOR, unchanged) => unchanged,
            // Concatenating files leaves their byte order marks between the objects.
            (_, Expected::ObjectOrArray) if remaining.starts_with(BOM) => return Ok(Some(BOM.len())),
            (_, Expected::ObjectOrArray) if !is_at_end && BOM.starts_with(remaining) => return Ok(None),
            (b'[', Expected::ObjectOrArray) => Expected::ElementOrArrayEnd,
            (b']', Expected::ElementOrArrayEnd | Expected::CommaOrArrayEnd) => Expected::ObjectOrArray,
            (b']', Expected::Element) => {
                return Err(self.build_error(offset, "the array has a comma after its last receipt"));
            }
            (b',', Expected::CommaOrArrayEnd) => Expected::Element,
            (_, Expected::CommaOrArrayEnd) => {
                return Err(self.build_error(offset, "expected ',' or ']' after a receipt in an array"));
            }
            (b'{', _) => return self.consume_object(offset, is_at_end, on_receipt),
            (0, _) => return Err(self.build_error(offset, NOT_TEXT_MESSAGE)),
            _ => {
                let byte = byte.escape_ascii();
                let message = format!("a receipt must be a JSON object, in braces, but this starts with '{byte}'");
                return Err(self.build_error(offset, message));
            }
        };
        Ok(Some(1))
    }

    /// Validates the object at `offset` and passes it on. Returns its length, or `None` if it needs more input.
    fn consume_object(
        &mut self,
        offset: usize,
        is_at_end: bool,
        on_receipt: &mut dyn FnMut(Hash, &[u8]),
    ) -> CliResult<Option<usize>> {
        let remaining = &self.buffer[offset..];
        let length = match self.scanner.find_object_end(remaining) {
            Some(length) => length,
            // The object cannot be completed. Validating what there is gives the error.
            None if is_at_end || remaining.len() > MAX_OBJECT_BYTES => remaining.len(),
            None => return Ok(None),
        };
        let json = convert_crlf_to_lf(&remaining[..length]);
        let id = ValidatedReceipt::validate_json(self.kind, &json)
            .map_err(|error| self.build_validation_error(offset, &json, error))?;
        on_receipt(id, &json);
        self.scanner = ObjectScanner::default();
        if self.expected != Expected::ObjectOrArray {
            self.expected = Expected::CommaOrArrayEnd;
        }
        Ok(Some(length))
    }

    /// Converts `error`, which concerns the object `json` at `offset`, to an error that names the line.
    fn build_validation_error(&self, offset: usize, json: &[u8], error: JsonError) -> CliError {
        // An object without its closing brace absorbs what follows. Its syntax error is then the cause, not its size.
        let syntax_error = receipt::canonicalize_json(json).err().filter(|error| error.offset < receipt::MAX_BYTES);
        let error = syntax_error.unwrap_or(error);
        let line_number = self.compute_line_number(offset) + error.count_preceding_lines(json);
        if json.get(error.offset) == Some(&0) {
            return self.build_line_error(line_number, NOT_TEXT_MESSAGE);
        }
        self.build_line_error(line_number, error)
    }

    fn build_error(&self, offset: usize, message: impl Display) -> CliError {
        self.build_line_error(self.compute_line_number(offset), message)
    }

    fn build_line_error(&self, line_number: u64, message: impl Display) -> CliError {
        CliError::usage(message).context(format_args!("{}, line {line_number}", self.source_name))
    }

    fn compute_line_number(&self, offset: usize) -> u64 {
        self.first_line_number + memchr::memchr_iter(b'\n', &self.buffer[..offset]).count() as u64
    }
}

/// The progress of the scan of one object, which is kept between reads so that no byte is scanned twice.
#[derive(Default)]
struct ObjectScanner {
    /// The offset of the next byte to scan, from the object's opening brace.
    offset: usize,
    depth: usize,
    is_in_string: bool,
}

impl ObjectScanner {
    /// Returns the object's length once `bytes` contains its closing brace, or a control character inside a string.
    fn find_object_end(&mut self, bytes: &[u8]) -> Option<usize> {
        loop {
            if self.is_in_string {
                self.offset += json::count_unescaped_bytes(bytes.get(self.offset..)?);
            }
            let byte = *bytes.get(self.offset)?;
            self.offset += 1;
            match (self.is_in_string, byte) {
                (_, b'"') => self.is_in_string = !self.is_in_string,
                (true, b'\\') => self.offset += 1,
                (true, _) => return Some(self.offset),
                (false, b'{') => self.depth += 1,
                (false, b'}') if self.depth == 1 => return Some(self.offset),
                (false, b'}') => self.depth -= 1,
                (false, _) => {}
            }
        }
    }
}

fn convert_crlf_to_lf(bytes: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b'\r', bytes).is_none() {
        return Cow::Borrowed(bytes);
    }
    let kept_offsets = (0..bytes.len()).filter(|offset| !bytes[*offset..].starts_with(b"\r\n"));
    kept_offsets.map(|offset| bytes[offset]).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    /// Reads `input` in two reads that are divided at `split_offset`.
    fn read_all(input: &str, split_offset: usize) -> CliResult<Vec<String>> {
        let (first, second) = input.as_bytes().split_at(split_offset);
        let source = Cursor::new(first.to_vec()).chain(Cursor::new(second.to_vec()));
        let mut reader = ReceiptReader::new(Path::new("-"), source, leaf::RECEIPT_KIND)?;
        let mut receipts = Vec::new();
        while reader.read_receipts(&mut |_, json| receipts.push(String::from_utf8_lossy(json).into()))? {}
        Ok(receipts)
    }

    #[test]
    fn receipts_do_not_depend_on_read_boundaries() {
        let input = "{\"a\":\r\n\"}\\\"\"} \u{feff}[{}, {\"b\":{}}]\u{1e}[]{\"c\":1}";
        let expected = ["{\"a\":\n\"}\\\"\"}", "{}", "{\"b\":{}}", "{\"c\":1}"];
        for split_offset in 0..=input.len() {
            assert_eq!(read_all(input, split_offset).unwrap(), expected, "split at {split_offset}");
        }
    }

    #[test]
    fn error_names_the_line_of_the_invalid_input() {
        for input in ["{}\n1", "[{},\n]", "[{}\n{}]", "[{}\n", "{\"a\":\n}", "{}\n{\"a\":1", "{}\n\0"] {
            let error = read_all(input, 1).unwrap_err();
            assert!(
                matches!(&error, CliError::Context { subject, .. } if subject == "standard input, line 2"),
                "{error}"
            );
        }
    }
}
