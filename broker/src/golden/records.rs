//! The records that the broker logs, the digests of requests, and the texts that approvers sign.

use counterfoil_verify::{
    SigningKey,
    broker::{Status, Step},
    leaf::Time,
};

use super::{assert_lines, create_hash, create_lease, create_request, create_sql, create_tool, round_trip_json};
use crate::{
    approval::{ApprovalRequest, has_valid_signature},
    approval_prompt,
    record::{Record, Sink, TransactionId},
    request::Action,
    rules::Scope,
};

fn create_key(name: &str) -> SigningKey {
    SigningKey::from_seed(name, &counterfoil_verify::Hash::digest(name).0).unwrap()
}

/// A record with a distinct value in every field.
fn create_full_record() -> Record {
    Record {
        outcome: Some(Status::Waiting),
        time: Time(1000),
        broker: "broker-1".into(),
        agent: "agent-7".into(),
        target: "shop/orders".into(),
        request: Some(create_hash(1)),
        refs: vec![create_hash(2)],
        reason: Some("why text".into()),
        content: Some(create_request(Action::Sql(create_sql()))),
        rules: Some(create_hash(3)),
        prompt: Some("approval text\n".into()),
        expires: Some(Time(2000)),
        approvers: vec![create_key("ada").verifier().clone()],
        approver: Some(create_key("bo").verifier().clone()),
        signature: Some("c2ln".into()),
        shareholders: vec!["cy".into()],
        sink: Some(Sink::Leased),
        caveat: Some("caveat text".into()),
        login: Some("role-1".into()),
        transaction: Some(TransactionId { xid: "4".into(), server_instance_id: "5".into() }),
        sequence: Some(9),
        open_from: Some(8),
        also_open: vec![6, 7],
        row_count: Some(10),
        sqlstate: Some("23505".into()),
        response: Some(create_hash(4)),
        ..Record::new(Step::Evaluated)
    }
}

#[test]
fn record_fields_keep_their_json() {
    assert_lines("record-fields.jsonl", &[round_trip_json(create_full_record())]);
}

/// Each line has a minimal record of one step, and whether it is logged as a decision.
#[test]
fn record_steps_keep_their_json_and_kind() {
    let steps = [
        Step::Started,
        Step::Unsealed,
        Step::Evaluated,
        Step::ApproverResponse,
        Step::Approval,
        Step::Stopped,
        Step::Dispatched,
        Step::Outcome,
    ];
    let records = steps.map(|step| Record { time: Time(1000), ..Record::new(step) });
    assert_lines("record-steps.jsonl", &records.map(|record| round_trip_json((record.is_decision(), record))));
}

#[test]
fn statuses_and_sinks_keep_their_names() {
    let statuses = [
        Status::Invalid,
        Status::Denied,
        Status::Allowed,
        Status::Waiting,
        Status::Approve,
        Status::Reject,
        Status::Approved,
        Status::Rejected,
        Status::Expired,
        Status::Withdrawn,
        Status::Held,
        Status::Dispatched,
        Status::NotRun,
        Status::Refused,
        Status::Failed,
        Status::RolledBack,
        Status::Committed,
        Status::Read,
        Status::Returned,
        Status::Ended,
        Status::Unknown,
        Status::Ok,
        Status::NotFound,
    ];
    let sinks = [Sink::Pooled, Sink::Leased, Sink::Sealed, Sink::LeasedCredentials, Sink::Proxied];
    assert_lines("statuses-and-sinks.jsonl", &[round_trip_json(statuses), round_trip_json(sinks)]);
}

#[test]
fn requests_keep_their_json_and_digests() {
    let actions = [Action::Sql(create_sql()), Action::Lease(create_lease()), Action::Tool(create_tool())];
    let requests = actions.map(create_request);
    assert_lines(
        "requests.jsonl",
        &requests.map(|request| round_trip_json((request.compute_digest().unwrap(), request))),
    );
}

#[test]
fn approval_prompts_keep_their_text() {
    let cases = [
        (Action::Sql(create_sql()), Some("role = 'clerk'\nwrites = true")),
        (Action::Sql(create_sql()), Some("writes = false")),
        (Action::Lease(create_lease()), Some("role = 'clerk'")),
        (Action::Tool(create_tool()), None),
    ];
    let prompts = cases.map(|(action, scope_toml)| {
        let scope: Option<Scope> = scope_toml.map(|text| toml::from_str(text).unwrap());
        approval_prompt::render_prompt(&create_request(action), create_hash(1), scope.as_ref()).unwrap()
    });
    assert_lines("approval-prompts.txt", &prompts);
}

/// Ed25519 is deterministic, so the signature in each record pins the signed text.
#[test]
fn approvers_sign_the_released_text() {
    let pending = ApprovalRequest::from_record(create_hash(5), create_full_record()).unwrap();
    let lines = [Status::Approve, Status::Reject].map(|status| {
        let record = pending.sign_response(&create_key("ada"), status).unwrap();
        assert!(has_valid_signature(&record));
        round_trip_json(Record { time: Time(3000), ..record })
    });
    assert_lines("approvals.jsonl", &lines);
}
