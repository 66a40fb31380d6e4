//! `demo mint`: a double spend, a partitioned minter and a stale minter, each refused.

use std::time::Instant;

use counterfoil_api::ErrorCode;
use counterfoil_client::{
    Error as ClientError, MintOptions, Redeemed,
    blocking::Client,
    owner::{CeremonyOutcome, CeremonyRequest, ShardConfig, Unattended, blocking::OwnerSession},
};
use counterfoil_shard::DEFAULT_SHARD;
use counterfoil_verify::{Hash, SigningKey, shard::Capability};
use serde_json::json;

use crate::{
    commands::verify,
    demo_cluster::{DemoCluster, DemoPrinter, build_demo_error},
    error::{CliError, CliResult, ExitKind},
    output::format_count,
    provision,
    requester::compute_request_digest,
    settings::Settings,
    wait::retry_until_ready,
};

const REQUEST: &str = r#"{"action": "refund", "order": 1042, "amount": 4200}"#;

type RedeemResult = Result<Redeemed, ClientError>;

pub fn run(settings: &Settings) -> CliResult {
    let printer = DemoPrinter { is_json: settings.json };
    printer.print_step("1. Start three replicas and a shard. replica-1 mints, and two of the three must cosign.")?;
    let cluster = DemoCluster::start()?;
    let agent = Agent {
        key: cluster.start_shard(provision::format_unlimited_register)?,
        request_digest: compute_request_digest(REQUEST.as_bytes())?,
        clients: (0..cluster.servers.len())
            .map(|index| cluster.create_shard_client(index))
            .collect::<CliResult<_>>()?,
    };

    printer.print_step(&format!("2. Mint a capability for {REQUEST}, and verify it offline."))?;
    let first_capability = agent.mint_capability(2)?;
    let finding = verify::check_proof(&cluster.fetch_policy()?, first_capability.proof())?;
    for line in &finding.lines {
        printer.print_detail(line)?;
    }

    printer.print_step("3. A double spend: redeem it through replica-2, then again through replica-3.")?;
    let redeemed = agent.redeem_with_retries(1, &first_capability, "first")??;
    printer.print_detail(format_args!("redeemed, as the entry {:.16}", redeemed.id()))?;
    let result = agent.redeem_with_retries(2, &first_capability, "second")?;
    let double_spend_code = require_refusal(&printer, result, ErrorCode::Spent)?;

    printer.print_step("4. A partition: mint another, cut the minter off, and redeem it there.")?;
    let second_capability = agent.mint_capability(0)?;
    cluster.servers[0].set_isolated(true);
    let started_at = Instant::now();
    let result = agent.redeem_once(0, &second_capability, "cut-off");
    let partition_code = require_refusal(&printer, result, ErrorCode::NoMajority)?;
    printer.print_detail(format_args!("that took {:.1} s", started_at.elapsed().as_secs_f64()))?;

    printer.print_step("5. Two owners hold a ceremony at replica-2, and make it the minter.")?;
    let outcome = move_minter_to_second_replica(&cluster)?;
    let epoch = outcome.record.epoch();
    printer.print_detail(format_args!("the shard is now at epoch {} and token {}", epoch.epoch, epoch.token))?;

    printer.print_step("6. A stale minter: heal the network, and redeem that capability there again.")?;
    cluster.servers[0].set_isolated(false);
    let result = agent.redeem_with_retries(0, &second_capability, "cut-off")?;
    let stale_minter_code = require_refusal(&printer, result, ErrorCode::StaleEpoch)?;
    let verdicts = retry_until_ready(|| fetch_quarantine_verdicts(&cluster))?;
    let verdict_count = format_count(verdicts.len(), "verdict");
    printer.print_detail(format_args!("what it wrote while cut off is in quarantine, with {verdict_count}"))?;
    let redeemed = agent.redeem_with_retries(0, &agent.mint_capability(0)?, "anew")??;
    printer.print_detail(format_args!("a new capability redeems, as the entry {:.16}", redeemed.id()))?;

    cluster.close()?;
    settings.print_report(&json!({
        "ok": true, "double_spend": double_spend_code, "partition": partition_code, "old_minter": stale_minter_code,
        "quarantine": verdicts,
    }))
}

/// The requester. Each method sends through the replica at `replica_index`.
struct Agent {
    key: SigningKey,
    request_digest: Hash,
    clients: Vec<Client>,
}

impl Agent {
    fn mint_capability(&self, replica_index: usize) -> CliResult<Capability> {
        retry_until_ready(|| self.clients[replica_index].mint(&self.key, &MintOptions::new(self.request_digest)))
    }

    fn redeem_once(&self, replica_index: usize, capability: &Capability, attempt: &str) -> RedeemResult {
        self.clients[replica_index].redeem(&self.key, capability, self.request_digest, attempt)
    }

    /// Repeats the attempt until the shard accepts or refuses it.
    fn redeem_with_retries(
        &self,
        replica_index: usize,
        capability: &Capability,
        attempt: &str,
    ) -> CliResult<RedeemResult> {
        retry_until_ready(|| match self.redeem_once(replica_index, capability, attempt) {
            Err(error) if error.is_transient() => Err(error),
            result => Ok(result),
        })
    }
}

/// Prints the refusal in `result`, and returns its code. It fails unless that is `expected_code`.
fn require_refusal(printer: &DemoPrinter, result: RedeemResult, expected_code: ErrorCode) -> CliResult<ErrorCode> {
    let Some(refusal) = result.err().filter(|error| error.code() == Some(&expected_code)) else {
        return Err(build_demo_error(&format!("a redemption was not refused with {expected_code}")));
    };
    printer.print_detail(format_args!("refused, {}", CliError::from_shard_request(refusal)))?;
    Ok(expected_code)
}

fn move_minter_to_second_replica(cluster: &DemoCluster) -> CliResult<CeremonyOutcome> {
    let request = CeremonyRequest {
        shard: DEFAULT_SHARD.into(),
        reason: "The minter is cut off.".into(),
        force: false,
        retained_record: None,
        config: ShardConfig { minter: Some("replica-2".into()), ..ShardConfig::default() },
    };
    let [coordinator, witness] = cluster.read_owner_keys()?;
    Ok(OwnerSession::open(&cluster.clients[1])?.run_ceremony(&request, &coordinator, &witness, &mut Unattended)?)
}

/// Returns the verdict of every superseded batch, or a transient error if one has not been logged yet.
fn fetch_quarantine_verdicts(cluster: &DemoCluster) -> CliResult<Vec<Hash>> {
    provision::wait_for_convergence(&cluster.clients)?;
    let batches = cluster.clients[1].get_shard(DEFAULT_SHARD)?.quarantine;
    let verdicts: Option<_> = batches.iter().map(|batch| batch.verdict).collect();
    verdicts.ok_or_else(|| CliError::new(ExitKind::TryAgain, "a superseded batch has no quarantine verdict"))
}
