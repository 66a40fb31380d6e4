//! Tickets that an agent replays, alters, or builds from a capability that no broker requested.

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../../broker/examples/self_checking_sink.rs"]
mod sink;

use counterfoil_tests::{
    broker::{AgentConnection, BrokerFixture, BrokerProcess},
    shard::RUNTIME,
};
use serde_json::{Value, json};

use crate::{
    fault_proxy::{Fault, FaultProxy},
    support::{INSERT_ORDER, assert_status, assert_status_and_cause, build_hold_call},
};

/// Requests a ticket for [`INSERT_ORDER`], and returns the call that runs it.
fn request_ticket(broker: &BrokerProcess) -> Value {
    let reply = broker.call_and_wait(&build_hold_call("write", INSERT_ORDER));
    assert_status_and_cause(&reply, "held", "once");
    json!({"ticket": reply["ticket"]})
}

/// Mints a capability for the request in `request_file`, with the broker's request key but without a broker.
fn mint_capability(fixture: &BrokerFixture, request_file: &str) -> String {
    let key_path = fixture.shard.request_key_file.to_str().unwrap();
    fixture.run_cli(&["mint", "--request", request_file, "--key", key_path]).expect_success()
}

#[test]
fn ticket_sent_to_two_brokers_runs_once_with_or_without_a_partition() {
    let mut fixture = BrokerFixture::start_with(3, &["fsync=off"]);
    fixture.write_config("b", fixture.postgres.port, "");
    let proxy = FaultProxy::start_for_url(&fixture.shard.cluster[2].url);
    let broker_a = fixture.start_broker("a");
    let broker_b = fixture.start_broker_with_url("b", &proxy.url());
    for _ in 0..5 {
        let ticket_call = request_ticket(&broker_a);
        let agents = [&broker_a, &broker_b].map(|broker| broker.send_call(&ticket_call));
        let mut replies = agents.map(|mut agent| agent.read_final_reply());
        replies.sort_by_key(|reply| reply["status"] != "committed");
        assert_status(&replies[0], "committed");
        assert_status_and_cause(&replies[1], "refused", "(spent)");
    }
    assert_eq!(fixture.count_orders(), "5");

    let ticket_call = request_ticket(&broker_b);
    proxy.inject_fault(" HTTP/1.1", Fault::CloseOnRequest);
    assert_status_and_cause(&broker_b.call_and_wait(&ticket_call), "not_run", "unavailable");
    assert_status(&broker_a.call_and_wait(&ticket_call), "committed");
    proxy.clear_fault();
    assert_status_and_cause(&broker_b.call_and_wait(&ticket_call), "refused", "(spent)");

    // Broker `b` can reach its replica, but the shard has no majority.
    let unspent_ticket_call = request_ticket(&broker_a);
    for replica in &mut fixture.shard.cluster.replicas[..2] {
        replica.kill();
    }
    assert_status_and_cause(&broker_b.call_and_wait(&unspent_ticket_call), "not_run", "unavailable");
    assert_eq!(fixture.count_orders(), "6");
}

#[test]
fn ticket_is_bound_to_its_request_its_agent_and_a_broker_evaluation() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let ticket_call = request_ticket(&broker);
    let mut altered_call = ticket_call.clone();
    altered_call["ticket"]["request"]["action"]["sql"]["statement"] = "INSERT INTO orders VALUES (2)".into();
    assert_status_and_cause(&broker.call_and_wait(&altered_call), "refused", "(other_request)");

    // The shard mints a capability for any registered requester, so a capability does not imply an approval.
    let mut forged_call = ticket_call.clone();
    forged_call["ticket"]["request"]["action"]["sql"]["scope"] = "refunds".into();
    forged_call["ticket"]["by_person"] = true.into();
    fixture.write_file("request.json", &forged_call["ticket"]["request"].to_string());
    forged_call["ticket"]["capability"] = mint_capability(&fixture, "request.json").into();
    assert_status_and_cause(&broker.call_and_wait(&forged_call), "refused", "signature");

    let mut other_agent = AgentConnection::connect(&fixture.path("a-stranger.sock")).unwrap();
    other_agent.send_call(&ticket_call);
    assert_status_and_cause(&other_agent.read_final_reply(), "refused", "another agent");
    assert_eq!(fixture.query_receipts(&["step=stopped", "agent=stranger"]).len(), 1);

    // Broker `b` has rules that require approval in every scope.
    fixture.write_config("b", fixture.postgres.port, "");
    fixture.replace_in_file("rules.toml", r#"sql = "shop/refunds""#, r#"sql = "shop/*""#);
    assert_status_and_cause(&fixture.start_broker("b").call_and_wait(&ticket_call), "refused", "to approve");
    assert_eq!(fixture.count_orders(), "0");
    assert_status(&broker.call_and_wait(&ticket_call), "committed");
}

#[test]
fn example_sink_redeems_a_capability_once_and_only_for_its_request() {
    let fixture = BrokerFixture::start();
    fixture.write_file("request.json", r#"{"ship": 1042}"#);
    fixture.write_file("other.json", r#"{"ship": 1043}"#);
    fixture.write_file("capability", &mint_capability(&fixture, "request.json"));
    let replica = fixture.first_replica();
    // The example's error message starts with the error code and a colon. This returns that code.
    let run_sink = |request_file: &str| {
        let arguments = [
            replica.url.clone(),
            fixture.shard.cluster.policy_file.display().to_string(),
            fixture.shard.request_key_file.display().to_string(),
            fixture.path("capability").display().to_string(),
            fixture.path(request_file).display().to_string(),
        ];
        let result = RUNTIME.block_on(sink::redeem_and_execute(&arguments, &replica.token));
        result.map_err(|error| error.to_string().split(':').next().unwrap().to_owned())
    };
    assert_eq!(run_sink("other.json"), Err("other_request".into()));
    assert_eq!(run_sink("request.json"), Ok(()));
    assert_eq!(run_sink("request.json"), Err("spent".into()));
}
