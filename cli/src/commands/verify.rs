//! `verify`: checks evidence files offline, or proofs that it fetches from a replica.

mod finding;
mod results;

use std::{
    io::BufReader,
    path::{Path, PathBuf},
    sync::Arc,
};

use counterfoil_audit::{PemPublicKey, verify_bundle};
use counterfoil_client::blocking::Client;
use counterfoil_verify::{
    self as verify, Hash, Policy, Proof,
    error::Unsupported,
    evidence::{BundleFinding, EnvelopeSigner, Evidence, EvidenceError, Subject},
    leaf, receipt,
};
pub use finding::Finding;
use finding::{describe_bundle, describe_evidence};
use results::Results;
use walkdir::WalkDir;

use super::append::hash_artifact;
use crate::{
    error::{CliError, CliResult, ExitKind},
    files,
    input::{ReceiptReader, read_single_receipt},
    output::{self, ProgressUnit},
    requester::read_request_digest,
    settings::{Settings, warn_if_policy_weaker},
};

const PROOF_EXTENSION: &str = "tlog-proof";

/// The value of `--signer`, in a form that clap can store.
type SharedSigner = Arc<dyn EnvelopeSigner + Send + Sync>;

#[derive(clap::Args)]
pub struct Args {
    /// Proofs, capabilities, directories of *.tlog-proof files, bundles, or evidence of a fork. `-` reads a proof from standard input
    #[arg(value_name = "PROOF", required_unless_present = "online")]
    files: Vec<PathBuf>,
    /// Also check that the proof is of the receipt in this file
    #[arg(long, value_name = "FILE", group = "subject")]
    receipt: Option<PathBuf>,
    /// For a capability or a redemption: also check that it is for the request in this file
    #[arg(long, value_name = "FILE", group = "subject", conflicts_with_all = ["signer", "online"])]
    request: Option<PathBuf>,
    /// Also check that the proof is of this file, as `append --artifact` logged it
    #[arg(long, value_name = "FILE", group = "subject")]
    artifact: Option<PathBuf>,
    /// The raw leaf, for a proof from another kind of log
    #[arg(long, value_name = "FILE", group = "subject", conflicts_with_all = ["signer", "online"])]
    entry: Option<PathBuf>,
    /// Require a DSSE envelope signed by this public key: a Counterfoil key, its file, or a PEM file
    #[arg(long, value_name = "PUBLIC_KEY", value_parser = parse_signer_arg)]
    signer: Option<SharedSigner>,
    /// Fetch the proofs from a replica: of --receipt or --artifact, or of each receipt in the files given
    #[arg(long)]
    online: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let policy = settings.load_policy()?;
    let subject = read_subject(args)?;
    let verifier = Verifier { policy: &policy, signer: args.signer.as_deref().map(|signer| signer as _) };
    let mut results = Results::new(settings.json);
    if args.online {
        // With the policy, the client waits for the cosignatures that this policy needs.
        let client = settings.create_client()?.with_policy(policy.clone());
        warn_if_policy_weaker(&client, &policy);
        verifier.check_online(&client, args, &subject, &mut results)?;
    } else {
        verifier.check_offline(&args.files, &subject, &mut results)?;
    }
    if let Some(path) = &args.junit {
        results.write_junit(path)?;
    }
    results.print_summary()
}

/// Verifies `proof` under `policy`, with no subject and no signer, and describes what it shows.
pub fn check_proof(policy: &Policy, proof: &Proof) -> CliResult<Finding> {
    Verifier { policy, signer: None }.check_evidence(&Evidence::Proof(Box::new(proof.clone())), &Subject::Any)
}

/// Verifies the bundle at `path`. Returns `None` if it is not a bundle.
///
/// Anything but a regular file is not read, because the caller could not read it again as another format.
pub fn verify_bundle_file(
    policy: &Policy,
    path: &Path,
    signer: Option<&dyn EnvelopeSigner>,
) -> CliResult<Option<BundleFinding>> {
    let Some(size) = files::get_regular_file_size(path) else { return Ok(None) };
    let progress_bar = output::create_progress_bar("verifying", ProgressUnit::Bytes, Some(size));
    let reader = files::decode_to_utf8(progress_bar.wrap_read(files::open_input(path)?));
    Ok(verify_bundle(policy, BufReader::new(reader), signer)?)
}

fn parse_signer_arg(argument: &str) -> CliResult<SharedSigner> {
    match files::read_text(Path::new(argument)) {
        Ok(text) if text.contains("-----BEGIN") => Ok(Arc::new(text.parse::<PemPublicKey>()?)),
        _ => Ok(Arc::new(files::parse_public_key_arg(argument)?)),
    }
}

fn read_subject(args: &Args) -> CliResult<Subject> {
    let read_raw_file = |path: &Path| files::read_bytes(path, files::open_input(path)?);
    if let Some(path) = &args.receipt {
        let json = read_single_receipt(path)?;
        return Ok(Subject::Receipt { json, file_bytes: read_raw_file(path).ok() });
    }
    if let Some(path) = &args.artifact {
        return hash_artifact(path).map(Subject::Artifact);
    }
    if let Some(path) = &args.entry {
        return read_raw_file(path).map(Subject::RawEntry);
    }
    match &args.request {
        Some(path) => read_request_digest(path).map(Subject::Request),
        None => Ok(Subject::Any),
    }
}

/// Returns the proofs under `path` if it is a directory, and otherwise `path` itself.
///
/// A directory without proofs is an error, so that a CI job cannot pass without checking anything.
fn list_evidence_files(path: &Path) -> CliResult<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut proof_paths = Vec::new();
    for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
        let entry_path = entry.map_err(|error| CliError::from_source(ExitKind::Usage, error))?.into_path();
        if entry_path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(PROOF_EXTENSION)) {
            proof_paths.push(entry_path);
        }
    }
    if proof_paths.is_empty() {
        return Err(CliError::new(ExitKind::NotFound, format!("the directory contains no .{PROOF_EXTENSION} file")));
    }
    Ok(proof_paths)
}

/// The conditions that apply to every piece of evidence.
struct Verifier<'a> {
    policy: &'a Policy,
    signer: Option<&'a dyn EnvelopeSigner>,
}

impl Verifier<'_> {
    fn check_offline(&self, arguments: &[PathBuf], subject: &Subject, results: &mut Results) -> CliResult {
        for argument in arguments {
            match list_evidence_files(argument) {
                Ok(paths) => {
                    for path in paths {
                        results.record(path.display(), self.check_file(&path, subject))?;
                    }
                }
                Err(error) => results.record(argument.display(), Err(error))?,
            }
        }
        Ok(())
    }

    fn check_file(&self, path: &Path, subject: &Subject) -> CliResult<Finding> {
        let Some(finding) = verify_bundle_file(self.policy, path, self.signer)? else {
            return self.check_evidence(&files::read_text(path)?.parse()?, subject);
        };
        if !matches!(subject, Subject::Any) {
            return Err(CliError::usage("a bundle cannot be bound to one file; verify a proof instead"));
        }
        Ok(describe_bundle(self.policy, &finding.bundle))
    }

    fn check_evidence(&self, evidence: &Evidence, subject: &Subject) -> CliResult<Finding> {
        let finding = evidence.verify(self.policy, subject, self.signer)?;
        describe_evidence(self.policy, &finding, self.signer)
    }

    fn check_online(&self, client: &Client, args: &Args, subject: &Subject, results: &mut Results) -> CliResult {
        if let Some(path) = args.receipt.as_ref().or(args.artifact.as_ref())
            && let Some(json) = subject.to_receipt_json()
        {
            let id = receipt::id(&json).map_err(CliError::usage)?;
            results.record(path.display(), self.check_fetched_proof(client, id, subject))?;
        }
        for path in &args.files {
            self.check_receipt_file_online(client, path, results)?;
        }
        if results.is_empty() {
            return Err(CliError::usage("give the receipts to check, in files or with --receipt or --artifact"));
        }
        Ok(())
    }

    fn check_receipt_file_online(&self, client: &Client, path: &Path, results: &mut Results) -> CliResult {
        let mut reader = ReceiptReader::new(path, files::open_input(path)?, leaf::RECEIPT_KIND)?;
        loop {
            let mut receipts = Vec::new();
            let has_more = reader.read_receipts(&mut |id, json| receipts.push((id, json.to_vec())))?;
            for (id, json) in receipts {
                let outcome = self.check_fetched_proof(client, id, &Subject::Receipt { json, file_bytes: None });
                results.record(format_args!("{} ({id:.16})", path.display()), outcome)?;
            }
            if !has_more {
                return Ok(());
            }
        }
    }

    /// The client's own verdict is not used, because the proof is verified again with the subject and the signer.
    fn check_fetched_proof(&self, client: &Client, id: Hash, subject: &Subject) -> CliResult<Finding> {
        let proof = client.get_proof(id, true)?.proof;
        self.check_evidence(&Evidence::Proof(Box::new(proof)), subject)
    }
}

/// Adds the advice that names a flag.
impl From<EvidenceError> for CliError {
    fn from(error: EvidenceError) -> Self {
        match error {
            EvidenceError::Verification(verify::Error::Unsupported(Unsupported::ForeignProof)) => {
                Self::usage(format!("{error}, with --entry FILE"))
            }
            EvidenceError::Verification(error) => error.into(),
            EvidenceError::UnknownFormat => Self::from_source(error.kind().into(), error).with_advice(
                "If it is a receipt, pass it with --receipt, or add --online. A bundle cannot come through a pipe",
            ),
            _ => Self::from_source(error.kind().into(), error),
        }
    }
}
