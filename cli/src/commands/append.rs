//! `append`: logs receipts from files or standard input, and prints their ids.
//!
//! A reader thread parses, validates and signs the input, while the main thread sends one request at a time.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, SyncSender},
    thread,
};

use counterfoil_client::{AppendOptions, AppendedBatch, AppendedReceipt, ReceiptBatch, ReceiptKind};
use counterfoil_verify::{
    Hash, SigningKey,
    artifact::{Artifact, ArtifactReceipt},
    dsse, receipt,
};
use indicatif::ProgressBar;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    files,
    input::ReceiptReader,
    output::{self, ProgressUnit, format_count},
    settings::Settings,
};

/// A request takes further queued batches until it has this size.
const TARGET_REQUEST_BYTES: usize = 4 << 20;
/// How many batches, each from one read of the input, may wait to be sent.
const BATCH_QUEUE_CAPACITY: usize = 24;
const HASH_BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, clap::ValueEnum)]
enum KindArg {
    Receipt,
    Decision,
}

impl From<KindArg> for ReceiptKind {
    fn from(kind: KindArg) -> Self {
        match kind {
            KindArg::Receipt => Self::Receipt,
            KindArg::Decision => Self::Decision,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// JSON objects, arrays of them or JSON Lines, plain or gzip. `-` is standard input
    #[arg(value_name = "FILE", required_unless_present = "artifact")]
    files: Vec<PathBuf>,
    /// Log a receipt with this file's name, size and SHA-256
    #[arg(long, value_name = "FILE", conflicts_with = "kind")]
    artifact: Vec<PathBuf>,
    /// A decision must have an "outcome"
    #[arg(long, value_enum, ignore_case = true, default_value = "receipt")]
    kind: KindArg,
    /// Wrap each receipt in a DSSE envelope, signed with this private key
    #[arg(long, value_name = "KEY_FILE")]
    sign: Option<PathBuf>,
    /// Finish only once the quorum has cosigned; exit 4 if it has not
    #[arg(long)]
    wait: bool,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let client = settings.create_client()?;
    let options = AppendOptions { kind: args.kind.into(), wait_for_quorum: args.wait };
    let total_bytes = args.files.iter().map(|path| files::get_regular_file_size(path)).sum();
    let progress_bar = output::create_progress_bar("logging", ProgressUnit::Bytes, total_bytes);
    let (sender, receiver) = mpsc::sync_channel(BATCH_QUEUE_CAPACITY);
    let producer = BatchProducer {
        receipt_paths: args.files.clone(),
        artifact_paths: args.artifact.clone(),
        kind: options.kind,
        signing_key: args.sign.as_deref().map(files::read_key).transpose()?,
        progress_bar: progress_bar.clone(),
        sender,
    };
    // The thread is not joined, because it may be blocked on standard input when a request fails.
    thread::spawn(move || producer.run());

    let mut totals = AppendTotals::default();
    let outcome = send_batches(&receiver, |batch| {
        let appended = client.append_batch(batch, options)?;
        totals.add_batch(&appended);
        let lines = format_acknowledgements(&appended.receipts, settings.json)?;
        progress_bar.suspend(|| output::write_bytes(lines))
    });
    progress_bar.finish_and_clear();
    totals.report_outcome(outcome, options.kind)
}

/// Hashes the file at `path`, and returns the receipt that records it.
pub fn hash_artifact(path: &Path) -> CliResult<ArtifactReceipt> {
    let progress_bar = output::create_progress_bar("hashing", ProgressUnit::Bytes, files::get_regular_file_size(path));
    let mut file = progress_bar.wrap_read(files::open_input(path)?);
    let mut buffer = vec![0; HASH_BUFFER_BYTES];
    let mut hasher = Sha256::new();
    let mut size = 0;
    while let byte_count @ 1.. = file.read(&mut buffer).context(path.display())? {
        hasher.update(&buffer[..byte_count]);
        size += byte_count as u64;
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    Ok(ArtifactReceipt { artifact: Artifact { name, size, sha256: Hash(hasher.finalize().into()) } })
}

/// The reader thread. It queues batches in input order, followed by the first error, if there is one.
struct BatchProducer {
    receipt_paths: Vec<PathBuf>,
    artifact_paths: Vec<PathBuf>,
    kind: ReceiptKind,
    signing_key: Option<SigningKey>,
    progress_bar: ProgressBar,
    sender: SyncSender<CliResult<ReceiptBatch>>,
}

impl BatchProducer {
    fn run(self) {
        if let Err(error) = self.read_inputs() {
            // If the receiver has been dropped, the main thread is reporting its own error.
            let _ = self.sender.send(Err(error));
        }
    }

    fn read_inputs(&self) -> CliResult {
        for path in &self.receipt_paths {
            self.read_receipt_file(path)?;
        }
        for path in &self.artifact_paths {
            let mut batch = ReceiptBatch::default();
            batch.push(&hash_artifact(path)?.to_json())?;
            self.queue_batch(batch)?;
        }
        Ok(())
    }

    fn read_receipt_file(&self, path: &Path) -> CliResult {
        let source = self.progress_bar.wrap_read(files::open_input(path)?);
        let mut reader = ReceiptReader::new(path, source, self.kind.as_str())?;
        loop {
            let mut batch = ReceiptBatch::default();
            let outcome = reader.read_receipts(&mut |id, json| batch.push_with_id(id, json));
            // The receipts that precede an invalid one are logged.
            self.queue_batch(batch)?;
            let has_more = outcome?;
            if !has_more {
                return Ok(());
            }
        }
    }

    fn queue_batch(&self, batch: ReceiptBatch) -> CliResult {
        if batch.is_empty() {
            return Ok(());
        }
        let batch = match &self.signing_key {
            Some(key) => sign_batch(&batch, key)?,
            None => batch,
        };
        self.sender.send(Ok(batch)).map_err(CliError::usage)
    }
}

/// Wraps each receipt of `batch` in an envelope that `key` signs.
fn sign_batch(batch: &ReceiptBatch, key: &SigningKey) -> CliResult<ReceiptBatch> {
    let mut envelopes = ReceiptBatch::default();
    for (id, json) in batch.iter() {
        let envelope = dsse::sign_envelope(json, key)?;
        let envelope_id =
            receipt::id(&envelope).map_err(CliError::usage).context(format_args!("the envelope of {id}"))?;
        envelopes.push_with_id(envelope_id, &envelope);
    }
    Ok(envelopes)
}

/// Sends every queued batch, merging those that arrived during the previous request.
///
/// So a slow pipe's receipts are sent without delay, and a large file's in few requests.
fn send_batches(
    receiver: &Receiver<CliResult<ReceiptBatch>>,
    mut send_batch: impl FnMut(ReceiptBatch) -> CliResult,
) -> CliResult {
    for first_batch in receiver {
        let mut batch = first_batch?;
        let input_outcome = merge_queued_batches(&mut batch, receiver);
        send_batch(batch)?;
        input_outcome?;
    }
    Ok(())
}

/// Extends `batch` from the queue without waiting. It stops at a queued error, and returns that error.
fn merge_queued_batches(batch: &mut ReceiptBatch, receiver: &Receiver<CliResult<ReceiptBatch>>) -> CliResult {
    while batch.byte_count() < TARGET_REQUEST_BYTES
        && let Ok(next_batch) = receiver.try_recv()
    {
        batch.extend_from_batch(&next_batch?);
    }
    Ok(())
}

/// Formats one line for each receipt: its acknowledgement as JSON, or else its id.
fn format_acknowledgements(receipts: &[AppendedReceipt], is_json: bool) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for receipt in receipts {
        if is_json {
            serde_json::to_writer(&mut lines, receipt)?;
        } else {
            write!(lines, "{}", receipt.id)?;
        }
        lines.push(b'\n');
    }
    Ok(lines)
}

/// What the replica has acknowledged so far.
#[derive(Default)]
struct AppendTotals {
    receipt_count: usize,
    duplicate_count: usize,
    is_quorum_missing: bool,
}

impl AppendTotals {
    fn add_batch(&mut self, appended: &AppendedBatch) {
        self.receipt_count += appended.receipts.len();
        self.duplicate_count += appended.receipts.iter().filter(|receipt| receipt.duplicate).count();
        self.is_quorum_missing |= appended.is_quorum_missing;
    }

    /// Prints the totals, or adds them to the command's error.
    fn report_outcome(&self, outcome: CliResult, kind: ReceiptKind) -> CliResult {
        let Self { receipt_count, duplicate_count, is_quorum_missing } = *self;
        let receipts = format_count(receipt_count, kind.as_str());
        let verb = if duplicate_count == 1 { "was" } else { "were" };
        let summary = format!("{receipts}, of which {duplicate_count} {verb} already in the log");
        let error = match outcome {
            Ok(()) if !is_quorum_missing => {
                output::print_note(format_args!("Logged {summary}."));
                return Ok(());
            }
            Ok(()) => {
                let message = format!("logged {summary}, but the quorum has not cosigned yet; run this again to wait");
                CliError::new(ExitKind::TryAgain, message)
            }
            Err(error) if receipt_count == 0 => error.with_advice("Nothing was acknowledged."),
            Err(error) => {
                // Not every receipt was sent, so even a closed standard output is reported.
                let message = format!("{error}. Logged before that: {summary}. Running this again is safe.");
                CliError::new(error.exit_kind(), message)
            }
        };
        Err(error.with_details(json!({"logged": receipt_count, "duplicates": duplicate_count})))
    }
}
