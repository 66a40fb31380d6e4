//! `shard`: creating shards, and showing their epochs and quarantine.

use counterfoil_api::{QuarantinedBatch, ShardDetail};
use counterfoil_client::owner::blocking::open_quarantine_case;
use counterfoil_shard::DEFAULT_SHARD;
use counterfoil_verify::{record::Record, shard::Epoch};
use serde_json::json;

use crate::{
    args::{ShardArg, ShardConfigArgs, parse_name},
    describe::{describe_backends, print_shard_table},
    error::CliResult,
    output::{self, format_count},
    proposal::ProposalArgs,
    provision,
    settings::Settings,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a shard. It takes two owners
    Create {
        #[arg(default_value = DEFAULT_SHARD, value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        config: ShardConfigArgs,
        #[command(flatten)]
        proposal: ProposalArgs,
    },
    /// List the shards
    List,
    /// Show a shard and its epochs
    Show(ShardNameArgs),
    /// List the batches that ceremonies have superseded
    Quarantine {
        #[command(flatten)]
        shard: ShardNameArgs,
        /// Open an audit case that links their verdicts
        #[arg(long)]
        open_case: bool,
    },
}

/// A shard's name, as a positional argument or as `--shard`.
#[derive(clap::Args)]
pub struct ShardNameArgs {
    #[arg(value_parser = parse_name, conflicts_with = "shard")]
    name: Option<String>,
    #[command(flatten)]
    flag: ShardArg,
}

impl ShardNameArgs {
    fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.flag.shard)
    }
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::Create { name, config, proposal } => {
            settings.print_report(&provision::create_shard(settings, &proposal, &name, &config.into())?)
        }
        Command::List => {
            let shards = settings.create_client()?.get_status()?.shards;
            if settings.json { output::print_json(&json!({"shards": shards})) } else { print_shard_table(&shards) }
        }
        Command::Show(shard) => {
            let detail = settings.create_client()?.get_shard(shard.name())?;
            if settings.json { output::print_json(&detail) } else { print_shard(&detail) }
        }
        Command::Quarantine { shard, open_case } => list_quarantine(settings, shard.name(), open_case),
    }
}

fn print_shard(ShardDetail { status, records, .. }: &ShardDetail) -> CliResult {
    print_shard_table(std::slice::from_ref(status))?;
    let backends = describe_backends(status.fence, &status.custody);
    let thresholds = status.thresholds;
    output::print_line("")?;
    output::print_line(format_args!(
        "{backends}; {} of {} machines sign a batch, and {} of {} owners a directive",
        thresholds.m_code, thresholds.n_code, thresholds.m_pol, thresholds.n_pol
    ))?;
    output::print_line("")?;
    output::print_table(["EPOCH", "TOKEN", "RECORD", "DRAWN UP", "REASON"], records.iter().filter_map(format_epoch_row))
}

fn format_epoch_row(record: &Record) -> Option<[String; 5]> {
    let Epoch { epoch, token, forced, reason, .. } = record.epoch()?;
    let reason = if *forced { format!("(forced) {reason}") } else { reason.clone() };
    Some([epoch.to_string(), token.to_string(), record.id().to_string(), record.time().to_string(), reason])
}

fn list_quarantine(settings: &Settings, shard: &str, should_open_case: bool) -> CliResult {
    let client = settings.create_client()?;
    let batches = client.get_shard(shard)?.quarantine;
    let case_id = if should_open_case { Some(open_quarantine_case(&client, shard, &batches)?.id) } else { None };
    if settings.json {
        return output::print_json(&json!({"batches": batches, "case": case_id}));
    }
    let header = ["BATCH", "EPOCH", "ENTRIES", "WAS FINAL", "SUPERSEDED BY", "VERDICT"];
    output::print_table(header, batches.iter().map(format_batch_row))?;
    if let Some(case_id) = case_id {
        output::print_line(format_args!("Opened the case {case_id}"))?;
    }
    Ok(())
}

fn format_batch_row(batch: &QuarantinedBatch) -> [String; 6] {
    [
        format!("{:.16}", batch.batch),
        batch.epoch.to_string(),
        format!("{} from {}", format_count(batch.entries, "entry"), batch.first),
        if batch.was_final { "YES" } else { "no" }.into(),
        format!("{:.16}", batch.superseded_by),
        batch.verdict.map_or("not logged yet".into(), |id| id.to_string()),
    ]
}
