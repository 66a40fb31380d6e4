//! Generates unique receipts of any size. The 400-byte receipts have the structure with which the benchmark's baseline
//! systems were measured.

use std::{io::Write, ops::Range, sync::LazyLock};

use counterfoil_verify::{Hash, receipt};
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// Repeated to pad a receipt to its exact size.
const PADDING: &str = "UPDATE orders SET status = refunded WHERE id = $1 ";
/// Closes the padded string and both objects.
const SUFFIX: &[u8] = br#""}}"#;
/// Smaller receipts have fewer fields.
const MIN_FULL_RECEIPT_BYTES: usize = 250;
/// Larger receipts are mostly lines of `TOOL_OUTPUT`.
const MAX_PADDED_RECEIPT_BYTES: usize = 1000;
const AGENT_COUNT: u64 = 1000;
const RECEIPTS_PER_RUN: u64 = 100_000;
const MAX_BATCH_BYTES: usize = 4_000_000;
const MAX_BATCH_RECEIPTS: usize = 10_000;

const WORD_COUNT: usize = 4096;
const LINE_COUNT: usize = (1 << 17) - 1;
const LINE_BYTES: usize = 80;
/// A prime, so that consecutive receipts start at distant lines of `TOOL_OUTPUT`.
const LINE_STRIDE: usize = 7919;

/// Simulated output of a tool: lines of random words with a log-uniform frequency, which compress like prose.
static TOOL_OUTPUT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = StdRng::seed_from_u64(1);
    let words: Vec<_> = (0..WORD_COUNT).map(|_| generate_word(&mut rng)).collect();
    let mut text = Vec::new();
    for line_number in 1..=LINE_COUNT {
        let line_end = line_number * LINE_BYTES;
        while text.len() < line_end {
            let rank = (WORD_COUNT as f64).powf(rng.random()) as usize;
            text.extend_from_slice(&words[rank - 1]);
            text.push(b' ');
        }
        let escaped_newline = br"\n";
        text.truncate(line_end - escaped_newline.len());
        text.extend_from_slice(escaped_newline);
    }
    text
});

fn generate_word(rng: &mut StdRng) -> Vec<u8> {
    let length: i32 = rng.random_range(2..11);
    (0..length).map(|_| rng.random_range(b'a'..=b'z')).collect()
}

/// Returns 32 hexadecimal digits that depend only on `number`.
pub fn derive_digest(number: u64) -> String {
    format!("{:.32}", Hash::digest(number.to_le_bytes()))
}

/// Generates receipts of the given size in bytes. A receipt depends only on that size and on its number.
#[derive(Clone, Copy, PartialEq)]
pub struct ReceiptGenerator(pub usize);

impl ReceiptGenerator {
    pub const DEFAULT: Self = Self(400);

    /// Appends the receipt `number` to `buffer`.
    pub fn write_receipt(self, buffer: &mut Vec<u8>, number: u64) {
        let padding_end = buffer.len() + self.0 - SUFFIX.len();
        let agent = number % AGENT_COUNT;
        let digest = derive_digest(number);
        let run = number / RECEIPTS_PER_RUN;
        let write_result = if self.0 < MIN_FULL_RECEIPT_BYTES {
            write!(buffer, r#"{{"actor":"agent-{agent:03}","outcome":"allow","data":{{"digest":"{digest}","s":""#)
        } else {
            write!(
                buffer,
                r#"{{"actor":"agent-{agent:03}","action":"postgres.execute","subject":"db/orders/{number:08}","outcome":"allow","run":"{run:05}","data":{{"digest":"{digest}","policy":"refunds-v3","shown":""#
            )
        };
        write_result.expect("a write to a vector succeeds");
        if self.0 > MAX_PADDED_RECEIPT_BYTES {
            let line_count = (padding_end - buffer.len()) / LINE_BYTES;
            let first_line = number as usize * LINE_STRIDE % (LINE_COUNT - line_count);
            buffer.extend_from_slice(&TOOL_OUTPUT[first_line * LINE_BYTES..][..line_count * LINE_BYTES]);
        }
        while buffer.len() < padding_end {
            buffer.extend_from_slice(PADDING.as_bytes());
        }
        buffer.truncate(padding_end);
        buffer.extend_from_slice(SUFFIX);
    }

    /// Returns the receipts `numbers` as JSON Lines.
    pub fn generate_lines(self, numbers: Range<u64>) -> Vec<u8> {
        let mut lines = Vec::with_capacity((numbers.end - numbers.start) as usize * (self.0 + 1));
        for number in numbers {
            self.write_receipt(&mut lines, number);
            lines.push(b'\n');
        }
        lines
    }

    /// Returns the id of the receipt `number`.
    pub fn compute_id(self, number: u64) -> Hash {
        receipt::id(&self.generate_lines(number..number + 1)).expect("a generated receipt is valid")
    }

    /// Splits `0..receipt_count` into ranges of at most `MAX_BATCH_RECEIPTS` receipts and `MAX_BATCH_BYTES` bytes.
    pub fn split_into_batches(self, receipt_count: u64) -> impl Iterator<Item = Range<u64>> + Send {
        let batch_size = (MAX_BATCH_BYTES / self.0).min(MAX_BATCH_RECEIPTS);
        (0..receipt_count).step_by(batch_size).map(move |first| first..receipt_count.min(first + batch_size as u64))
    }
}
