//! `sign`, `inbox` and `trace`: a requester's commands for the signer.

use std::path::{Path, PathBuf};

use counterfoil_api::TraceResponse;
use counterfoil_shard::signer::SignPayload;
use counterfoil_verify::{Checkpoint, Hash, text, witness::parse_consistency_proof};
use serde_json::json;

use crate::{
    args::{ShardArg, parse_name},
    error::{CliError, CliResult, Context},
    files, output,
    requester::{create_shard_client, require_result},
    settings::Settings,
};

/// A checkpoint's origin, size and root hash. Any further line is an extension.
const CHECKPOINT_LINE_COUNT: usize = 3;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("payload").required(true))]
pub struct SignArgs {
    /// The purpose in the signer's register
    #[arg(value_parser = parse_name)]
    purpose: String,
    /// Sign these 32 bytes, given in hex
    #[arg(long, value_name = "HEX", group = "payload")]
    digest: Option<Hash>,
    /// Compute a MAC of this file, of at most 4 KiB. Its bytes are logged
    #[arg(long, value_name = "FILE", group = "payload")]
    mac: Option<PathBuf>,
    /// Sign the checkpoint in this file: `old SIZE`, the consistency proof, an empty line, and the checkpoint's text
    #[arg(long, value_name = "FILE", group = "payload")]
    checkpoint: Option<PathBuf>,
    /// The signature's destination, if the purpose requires one
    #[arg(long)]
    destination: Option<String>,
    #[command(flatten)]
    shard: ShardArg,
}

#[derive(clap::Args)]
pub struct InboxArgs {
    /// Acknowledge the results once they are printed, which removes them from the inbox
    #[arg(long)]
    ack: bool,
    #[command(flatten)]
    shard: ShardArg,
}

#[derive(clap::Args)]
pub struct TraceArgs {
    /// The sign request's id
    id: Hash,
    /// Print only its signature or capability
    #[arg(long)]
    result: bool,
}

/// What `sign` was asked to sign.
struct SignInput {
    payload: SignPayload,
    /// With `--checkpoint`: the checkpoint to which the signature is attached.
    checkpoint: Option<Checkpoint>,
}

/// Runs `sign`.
pub fn request_signature(settings: &Settings, args: SignArgs) -> CliResult {
    let SignInput { payload, checkpoint } = read_sign_input(&args)?;
    let shard = &args.shard.shard;
    let client = create_shard_client(settings)?;
    if let Some(checkpoint) = &checkpoint {
        client.check_purpose_origin(shard, &args.purpose, &checkpoint.origin)?;
    }
    let key = settings.load_request_key()?;
    let trace =
        client.sign(&key, [shard, &args.purpose], args.destination, payload).map_err(CliError::from_shard_request)?;
    require_result(&trace)?;

    let assembled = checkpoint.map(|checkpoint| client.assemble_signed_checkpoint(&trace, &checkpoint)).transpose()?;
    let (signed_checkpoint, public_key) = assembled.unzip();
    match signed_checkpoint {
        _ if settings.json => output::print_json(&json!({
            "ok": true, "id": trace.id, "signature": trace.signature,
            "checkpoint": signed_checkpoint, "vkey": public_key,
        }))?,
        Some(signed_checkpoint) => output::write_bytes(signed_checkpoint.to_string())?,
        None => output::print_line(trace.signature.as_deref().unwrap_or_default())?,
    }
    // The signature has been printed. If the acknowledgement fails, the result stays in the inbox until it expires.
    let _ = client.acknowledge_result(&key, &trace);
    Ok(())
}

fn read_sign_input(args: &SignArgs) -> CliResult<SignInput> {
    if let Some(path) = &args.checkpoint {
        return read_checkpoint_request(path);
    }
    let payload = match &args.mac {
        Some(path) => SignPayload::Mac(text::encode_base64(files::read_bytes(path, files::open_input(path)?)?)),
        // The argument group requires `--digest` if neither file is given.
        None => SignPayload::Digest(args.digest.unwrap_or_default()),
    };
    Ok(SignInput { payload, checkpoint: None })
}

/// Reads the body of a tlog-witness request, whose checkpoint need not be signed.
fn read_checkpoint_request(path: &Path) -> CliResult<SignInput> {
    let text = files::read_normalized_text(path)?;
    let Some((proof_text, note_text)) = text.split_once("\n\n") else {
        return Err(CliError::usage("the file has no empty line before its checkpoint").context(path.display()));
    };
    let (old_size, proof) = parse_consistency_proof(proof_text).context(path.display())?;
    let checkpoint_text = note_text.split("\n\n").next().unwrap_or_default();
    if checkpoint_text.lines().count() > CHECKPOINT_LINE_COUNT {
        let message = "the checkpoint has extension lines, which the signer does not sign";
        return Err(CliError::usage(message).context(path.display()));
    }
    let checkpoint: Checkpoint = checkpoint_text.parse().context(path.display())?;
    let payload = SignPayload::Checkpoint { head: checkpoint.head, old_size, proof };
    Ok(SignInput { payload, checkpoint: Some(checkpoint) })
}

/// Runs `inbox`.
pub fn show_inbox(settings: &Settings, args: &InboxArgs) -> CliResult {
    let key = settings.load_request_key()?;
    let client = create_shard_client(settings)?;
    let results = client.get_inbox(&args.shard.shard, key.verifier().name()).map_err(CliError::from_shard_request)?;
    if settings.json {
        output::print_json(&json!({"results": results}))?;
    } else {
        output::print_table(["ID", "PURPOSE", "RESULT"], results.iter().map(format_inbox_row))?;
    }
    if args.ack {
        for result in &results {
            client.acknowledge_result(&key, result).map_err(CliError::from_shard_request)?;
        }
    }
    Ok(())
}

fn format_inbox_row(trace: &TraceResponse) -> [String; 3] {
    let result = trace.signature.as_deref().unwrap_or("a capability; `counterfoil trace ID --result` prints it");
    [trace.id.to_string(), trace.purpose.clone(), result.into()]
}

/// Runs `trace`.
pub fn show_trace(settings: &Settings, args: &TraceArgs) -> CliResult {
    let trace = settings.create_client()?.get_trace(&args.id)?;
    if settings.json {
        return output::print_json(&trace);
    }
    if args.result {
        return match trace.signature.as_ref().or(trace.capability.as_ref()) {
            Some(result) => output::print_lines(result),
            None => require_result(&trace),
        };
    }
    let TraceResponse { shard, requester, purpose, state, steps, guard, cause, signature, .. } = &trace;
    output::print_line(format_args!("{requester} asked the shard {shard} for {purpose}. It is {state}."))?;
    output::print_line("")?;
    let rows = steps.iter().map(|step| [step.state.to_string(), step.time.to_string(), step.entry.to_string()]);
    output::print_table(["STEP", "TIME", "ENTRY"], rows)?;
    output::print_line("")?;
    let remedy = trace.format_remedy();
    for (label, value) in [("guard", guard), ("cause", cause), ("remedy", &remedy), ("signature", signature)] {
        if let Some(value) = value {
            output::print_line(format_args!("{label:10} {value}"))?;
        }
    }
    output::print_line("`counterfoil proof ENTRY` proves a step.")
}
