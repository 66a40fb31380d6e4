//! Formatting what verified evidence shows, as lines of text and as JSON.

use counterfoil_api::now;
use counterfoil_verify::{
    Policy, VerifiedCheckpoint,
    bundle::VerifiedBundle,
    evidence::{CapabilityFinding, EntryFinding, EnvelopeSigner, EvidenceFinding, ForkFinding, SubjectMatch},
    shard,
};
use serde_json::{Value, json};

use crate::{
    error::{CliError, CliResult},
    output::format_count,
};

/// How many characters of a receipt are printed.
const MAX_CONTENT_CHARS: usize = 300;
const UNSPENT_CAVEAT: &str =
    "NOT checked: only redeeming it can show that it is unspent, and that its epoch is current";

/// What was proved, in both output formats.
pub struct Finding {
    pub lines: Vec<String>,
    pub json: Value,
}

/// Describes `finding`, which was verified with `signer`. A proved fork is returned as an error, so that it exits 1.
pub fn describe_evidence(
    policy: &Policy,
    finding: &EvidenceFinding,
    signer: Option<&dyn EnvelopeSigner>,
) -> CliResult<Finding> {
    match finding {
        EvidenceFinding::Entry(finding) => Ok(match &finding.capability {
            Some(capability) if matches!(finding.subject_match, None | Some(SubjectMatch::Request)) => {
                describe_capability(policy, finding, capability)
            }
            _ => describe_entry(policy, finding, signer),
        }),
        EvidenceFinding::RawEntry { index, checkpoint } => Ok(describe_raw_entry(policy, *index, checkpoint)),
        EvidenceFinding::Fork(fork) => Err(describe_fork(fork)),
    }
}

pub fn describe_bundle(policy: &Policy, bundle: &VerifiedBundle) -> Finding {
    let VerifiedBundle { query, checkpoints, ids, .. } = bundle;
    let mut lines = vec![format!("bundle    {}, each logged and matching {query}", format_count(ids.len(), "receipt"))];
    for verified in checkpoints {
        lines.push(format!("covers    {}", verified.checkpoint.origin));
        lines.extend(describe_signatures(policy, verified).iter().map(|line| format!("  {line}")));
    }
    lines.push("To show that none is missing, run: counterfoil audit URL --complete FILE".into());
    Finding { lines, json: json!({"receipts": ids.len(), "query": query, "checkpoints": checkpoints}) }
}

fn describe_entry(policy: &Policy, finding: &EntryFinding, signer: Option<&dyn EnvelopeSigner>) -> Finding {
    let EntryFinding { entry, index, .. } = finding;
    let header = entry.stamp();
    let origin = &entry.checkpoint().checkpoint.origin;
    let subject_match = finding.subject_match.map(describe_subject_match);
    let signer_label = signer.map(EnvelopeSigner::format_label);
    let id = entry.id().map_or("(no id without its content)".into(), |id| id.to_string());
    let content = match entry.body() {
        Some(body) => format_content(body),
        None if subject_match.is_some() => "left out of the proof".into(),
        None => "left out of the proof, so NOT checked; pass --receipt or --artifact to bind it to a file".into(),
    };

    let mut lines = vec![
        format!("{:9} {id}", header.kind),
        format!("content   {content}"),
        format!("logged    by {} at {}, as entry {index} of {origin}", header.writer, header.time),
    ];
    lines.extend(subject_match.map(|description| format!("matches   {description}")));
    lines.extend(signer_label.as_ref().map(|label| format!("envelope  signed by {label}")));
    lines.extend(describe_signatures(policy, entry.checkpoint()));
    let json = json!({
        "id": entry.id(),
        "kind": header.kind,
        "writer": header.writer,
        "time": header.time,
        "index": index,
        "origin": origin,
        "checkpoint": entry.checkpoint(),
        "matches": subject_match,
        "signer": signer_label,
    });
    Finding { lines, json }
}

fn describe_capability(policy: &Policy, finding: &EntryFinding, capability: &CapabilityFinding) -> Finding {
    let CapabilityFinding { grant, attempt, .. } = capability;
    let entry = &finding.entry;
    let header = entry.stamp();
    let id = entry.id().unwrap_or_default();
    let subject_match = finding.subject_match.map(describe_subject_match);
    let is_expired = capability.is_expired(now());

    let mut lines = vec![
        format!("{} {id}", if attempt.is_some() { "redemption" } else { "capability" }),
        format!("request   {}", grant.request),
        format!("holder    {}", grant.holder),
        format!("trace     {}", grant.nonce),
        format!("shard     {}, in epoch {} under token {}", grant.shard, grant.epoch, grant.token),
    ];
    lines.extend(subject_match.map(|description| format!("matches   {description}")));
    match attempt {
        Some(attempt) => lines.push(format!("spent     at {}, by the attempt {attempt}", header.time)),
        None => {
            lines.push(format!("{}   {}", if is_expired { "EXPIRED" } else { "expires" }, grant.expires));
            lines.push(format!("unspent   {UNSPENT_CAVEAT}"));
        }
    }
    lines.extend(describe_signatures(policy, entry.checkpoint()));
    let json = json!({
        "id": id,
        "kind": header.kind,
        "time": header.time,
        "grant": grant,
        "attempt": attempt,
        "expired": is_expired,
        "unspent": attempt.is_none().then_some(UNSPENT_CAVEAT),
        "checkpoint": entry.checkpoint(),
        "matches": subject_match,
    });
    Finding { lines, json }
}

fn describe_raw_entry(policy: &Policy, index: u64, verified: &VerifiedCheckpoint) -> Finding {
    let mut lines = vec![format!("entry     the given bytes are entry {index} of {}", verified.checkpoint.origin)];
    lines.extend(describe_signatures(policy, verified));
    Finding { lines, json: json!({"index": index, "checkpoint": verified}) }
}

fn describe_fork(fork: &ForkFinding) -> CliError {
    let ForkFinding { key, shorter, longer, other_root, .. } = fork;
    let message = format!(
        "the fork is proved: the key {} signed the root {} for {}, and also a tree of {} whose root at that size is \
         {other_root}",
        key.label(),
        shorter.root,
        format_count(shorter.size, "entry"),
        longer.size,
    );
    let details = json!({"fork": {"origin": key.name(), "key": key, "proved": true}});
    CliError::verification_failed(message).with_details(details)
}

/// Returns a line for the log's signature, one for each cosignature, and one for the quorum.
fn describe_signatures(policy: &Policy, verified: &VerifiedCheckpoint) -> Vec<String> {
    let tree_size = format_count(verified.checkpoint.head.size, "entry");
    let mut lines = vec![format!("signed    by the log's key {}, in a tree of {tree_size}", verified.log_key.label())];
    for cosigner in &verified.cosigners {
        let time_suffix = cosigner.time.map(|time| format!(" at {time}")).unwrap_or_default();
        lines.push(format!("cosigned  by {} ({}){time_suffix}", cosigner.name, cosigner.key.label()));
    }
    lines.push(if shard::is_epoch_origin(&verified.checkpoint.origin) {
        "quorum    met: a majority of the shard's group, as two owners named it".into()
    } else {
        format!("quorum    met: your policy needs {}", policy.describe_quorum())
    });
    lines
}

/// These texts are also the values of the JSON field `matches`.
fn describe_subject_match(subject_match: SubjectMatch) -> &'static str {
    match subject_match {
        SubjectMatch::ReceiptId => "the receipt file",
        SubjectMatch::ReceiptBytes => "the receipt file, byte for byte",
        SubjectMatch::EnvelopePayload => "the receipt file, as the payload of its envelope",
        SubjectMatch::ArtifactDigest => "the artifact's size and SHA-256",
        SubjectMatch::ArtifactNameAndDigest => "the artifact's name, size and SHA-256",
        SubjectMatch::Request => "the request file",
    }
}

/// Formats a receipt on one line, truncated to [`MAX_CONTENT_CHARS`].
fn format_content(body: &[u8]) -> String {
    let single_line = String::from_utf8_lossy(body).lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let suffix = if single_line.chars().count() > MAX_CONTENT_CHARS { " … (cut short)" } else { "" };
    format!("{single_line:.MAX_CONTENT_CHARS$}{suffix}")
}
