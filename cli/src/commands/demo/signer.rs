//! `demo signer`: sign requests that reach each final state.

use counterfoil_api::{SignerMessage, TraceResponse, now};
use counterfoil_client::blocking::Client;
use counterfoil_shard::{
    DEFAULT_SHARD,
    signer::{SignPayload, SignRequest, transitions::RequestState},
};
use counterfoil_verify::{
    Hash, Head, SigningKey, VerifierKey, merkle,
    shard::{DirectiveAction, Mode},
    text,
};
use itertools::Itertools;
use serde_json::{Map, Value, json};

use crate::{
    demo_cluster::{DemoCluster, DemoPrinter, ensure},
    error::{CliError, CliResult, ExitKind},
    proposal::{ProposalArgs, Proposer},
    provision::format_requester_table,
    settings::Settings,
    wait::retry_until_ready,
};

/// The register, without its requester.
const REGISTER_PURPOSES: &str = r#"format = "counterfoil/register/v1"
signer.ack = "3s"
probation.days = 0
purpose.capability.kind = "capability"
purpose.webhook = { kind = "mac", budget = "1/h" }
purpose.payout = { kind = "digest", money = true, go = "Agreed for the demo.", destination_hold = "1h" }
purpose.log = { kind = "checkpoint", origin = "example.com/log" }
"#;

pub fn run(settings: &Settings) -> CliResult {
    let printer = DemoPrinter { is_json: settings.json };
    printer.print_step("1. Start three replicas and a signer. The requester holds only its request key.")?;
    let cluster = DemoCluster::start()?;
    let key = cluster.start_shard(format_register)?;
    let owners = Proposer::open(&cluster.settings(0), &ProposalArgs::default())?;
    for (purpose, mode) in [("webhook", Mode::Shadow), ("payout", Mode::Armed), ("log", Mode::Armed)] {
        owners.commit_directive(DEFAULT_SHARD, DirectiveAction::Mode { purpose: purpose.into(), mode })?;
    }
    let mut requester =
        Requester { printer: &printer, key, client: cluster.create_shard_client(1)?, traces: Map::new() };
    let mac_payload = SignPayload::Mac(text::encode_base64("order 1042 shipped"));

    printer.print_step("2. Shadowed: ask for a MAC from a purpose that owners have not armed.")?;
    let shadowed_id = requester.send_request("webhook", None, mac_payload.clone());
    requester.show_trace(shadowed_id, RequestState::Shadowed, None)?;

    printer.print_step("3. Throttled: ask again, though that purpose's budget is one an hour.")?;
    let throttled_id = requester.send_request("webhook", None, mac_payload);
    requester.show_trace(throttled_id, RequestState::Throttled, Some("purpose_budget"))?;

    printer.print_step("4. Held: ask to sign a payout to a destination that the signer has not seen.")?;
    let payout_payload = SignPayload::Digest(Hash::digest("pay 4200 to account-77"));
    let payout_id = requester.send_request("payout", Some("account-77"), payout_payload);
    requester.show_trace(payout_id, RequestState::Held, Some("destination-hold"))?;

    printer.print_step("5. Acked: an owner releases it, and the requester takes the signature from its inbox.")?;
    owners.commit_directive(DEFAULT_SHARD, DirectiveAction::Release { request: payout_id })?;
    let delivered = requester.wait_for_state(payout_id, RequestState::Delivered)?;
    retry_until_ready(|| requester.client.acknowledge_result(&requester.key, &delivered))?;
    requester.show_trace(payout_id, RequestState::Acked, None)?;

    printer.print_step(
        "6. Refused: have a log's first checkpoint signed, then ask for another history of the same size.",
    )?;
    let unacknowledged_id = requester.send_request("log", None, build_checkpoint_payload("what happened", 0));
    let conflicting_id = requester.send_request("log", None, build_checkpoint_payload("what did not", 1));
    requester.show_trace(conflicting_id, RequestState::Refused, Some("sign-extends-only"))?;

    printer.print_step(
        "7. Expired: the requester never acknowledges that first checkpoint. It is sent once more, then ends.",
    )?;
    requester.show_trace(unacknowledged_id, RequestState::Expired, None)?;
    cluster.close()?;
    settings.print_report(&json!({"ok": true, "traces": requester.traces}))
}

fn format_register(requester_key: &VerifierKey) -> String {
    let requester = format_requester_table(requester_key, &["capability", "webhook", "payout", "log"], "100/s");
    format!("{REGISTER_PURPOSES}{requester}")
}

/// Returns a request to sign the checkpoint of a log whose only leaf is `entry`.
fn build_checkpoint_payload(entry: &str, old_size: u64) -> SignPayload {
    let head = Head { size: 1, root: merkle::hash_leaf(entry.as_bytes()) };
    SignPayload::Checkpoint { head, old_size, proof: Vec::new() }
}

struct Requester<'a> {
    printer: &'a DemoPrinter,
    key: SigningKey,
    client: Client,
    /// The traces that have been shown, keyed by their state.
    traces: Map<String, Value>,
}

impl Requester<'_> {
    /// Sends a request, and returns its id. The response is ignored, because the trace shows the outcome.
    fn send_request(&self, purpose: &str, destination: Option<&str>, payload: SignPayload) -> Hash {
        let request =
            SignRequest::new(&self.key, now(), [DEFAULT_SHARD, purpose], destination.map(Into::into), payload);
        let id = request.id();
        let _ = self.client.send_signer_message(&SignerMessage::Request(request));
        id
    }

    fn wait_for_state(&self, id: Hash, state: RequestState) -> CliResult<TraceResponse> {
        retry_until_ready(|| match self.client.get_trace(&id) {
            Ok(trace) if trace.state == state => Ok(trace),
            _ => Err(CliError::new(ExitKind::TryAgain, format!("the demo failed: the request {id} is not {state}"))),
        })
    }

    /// Waits until the request is in `state`, checks that `expected_guard` stopped it, and prints its trace.
    fn show_trace(&mut self, id: Hash, state: RequestState, expected_guard: Option<&str>) -> CliResult {
        let trace = self.wait_for_state(id, state)?;
        ensure(trace.guard.as_deref() == expected_guard, &format!("an unexpected guard stopped the request {id}"))?;
        self.printer.print_detail(trace.steps.iter().map(|step| step.state).join(" > "))?;
        for (label, value) in [("guard", &trace.guard), ("cause", &trace.cause), ("remedy", &trace.remedy)] {
            if let Some(value) = value {
                self.printer.print_detail(format_args!("{label:7} {value}"))?;
            }
        }
        self.traces.insert(state.to_string(), json!(trace));
        Ok(())
    }
}
