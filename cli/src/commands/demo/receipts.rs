//! `demo receipts`: receipts are logged on both sides of a partition, merged, proved, and verified offline.

use counterfoil_client::{AppendOptions, blocking::Client};
use counterfoil_verify::{Hash, Proof, proof::ProofExtra};
use serde_json::json;

use crate::{
    commands::verify,
    demo_cluster::{DemoCluster, DemoPrinter, build_demo_error, ensure},
    error::CliResult,
    output::format_count,
    provision,
    settings::Settings,
};

const SAMPLE_RECEIPTS: &str = include_str!("../../../samples/agent-actions.jsonl");

pub fn run(settings: &Settings) -> CliResult {
    let printer = DemoPrinter { is_json: settings.json };
    printer.print_step("1. Start three replicas, and pin their policy.")?;
    let cluster = DemoCluster::start()?;
    let policy = cluster.fetch_policy()?;
    printer.print_detail(format_args!("a proof needs {}", policy.describe_quorum()))?;

    printer.print_step("2. Cut replica-1 off from the others, and log receipts on both sides.")?;
    cluster.servers[0].set_isolated(true);
    let receipts: Vec<_> = SAMPLE_RECEIPTS.lines().collect();
    let (minority_receipts, majority_receipts) = receipts.split_at(receipts.len() / 2);
    let minority = append_on_one_side(&printer, &cluster.clients[0], minority_receipts)?;
    let majority = append_on_one_side(&printer, &cluster.clients[1], majority_receipts)?;
    ensure(minority.superroot != majority.superroot, "the two sides of the partition have the same superroot")?;

    printer.print_step("3. Heal the network. The replicas merge by union.")?;
    cluster.servers[0].set_isolated(false);
    let superroot = provision::wait_for_convergence(&cluster.clients)?;
    printer.print_detail(format_args!("all three now have the superroot {superroot:.16}"))?;

    printer.print_step("4. Ask replica-3, which took no receipts, to prove one that replica-1 took while cut off.")?;
    let verified = cluster.clients[2].clone().with_policy(policy.clone()).get_verified_proof(minority.last_id)?;
    let proof = verified.proof();
    printer.print_detail(format_args!("the proof is {} bytes", proof.to_string().len()))?;

    printer.print_step("5. Stop every replica and delete its data. Verify the proof with only the policy.")?;
    cluster.close()?;
    let finding = verify::check_proof(&policy, proof)?;
    for line in &finding.lines {
        printer.print_detail(line)?;
    }

    printer.print_step("6. Change the amount in the proof from 4200 to 9200, and verify again.")?;
    let Err(refusal) = verify::check_proof(&policy, &alter_amount(proof)?) else {
        return Err(build_demo_error("the altered proof verified"));
    };
    let refusal = refusal.to_string();
    printer.print_detail(format_args!("refused: {refusal}"))?;
    settings.print_report(&json!({"ok": true, "superroot": superroot, "verified": finding.json, "altered": refusal}))
}

/// The state of one side of the partition after its appends.
struct PartitionSide {
    last_id: Hash,
    superroot: Hash,
}

fn append_on_one_side(printer: &DemoPrinter, client: &Client, receipts: &[&str]) -> CliResult<PartitionSide> {
    let mut last_id = None;
    for receipt in receipts {
        last_id = Some(client.append_receipt(receipt.as_bytes(), AppendOptions::default())?.id);
    }
    let last_id = last_id.ok_or_else(|| build_demo_error("the sample has too few receipts"))?;
    let status = client.get_status()?;
    let receipt_count = format_count(receipts.len(), "receipt");
    let superroot = status.superroot;
    printer
        .print_detail(format_args!("{} took {receipt_count}; its superroot is {superroot:.16}", status.replica.name))?;
    Ok(PartitionSide { last_id, superroot })
}

fn alter_amount(proof: &Proof) -> CliResult<Proof> {
    let extra = ProofExtra::from_proof(proof)?;
    let body = String::from_utf8_lossy(extra.body.unwrap_or_default()).replace("4200", "9200");
    let altered_extra = ProofExtra { body: Some(body.as_bytes()), ..extra };
    Ok(Proof { extra: Some(altered_extra.encode()), ..proof.clone() })
}
