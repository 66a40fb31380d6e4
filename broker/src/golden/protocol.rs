//! Every message on an agent's socket.

use counterfoil_verify::broker::Status;

use super::{
    assert_lines, create_hash, create_lease, create_raw_json, create_request, create_sql, create_tool, round_trip_json,
};
use crate::{
    format_version::FormatVersion,
    protocol::{Call, Column, LeasedCredentials, Reply, ScopeInfo, SqlCall, ToolCallReport},
    request::Action,
    ticket::Ticket,
};

fn create_ticket() -> Ticket {
    Ticket {
        version: FormatVersion,
        request: create_request(Action::Sql(create_sql())),
        capability: "proof text".into(),
        refs: vec![create_hash(1)],
        is_manually_approved: true,
        signature: "c2ln".into(),
    }
}

#[test]
fn agent_calls_keep_their_json() {
    let calls = [
        Call::Sql(SqlCall {
            database: "shop".into(),
            scope: "orders".into(),
            statement: "SELECT $1".into(),
            params: vec![create_raw_json("7")],
            types: vec!["bigint".into()],
            reason: Some("reason text".into()),
            hold: true,
        }),
        Call::Ticket(create_ticket()),
        Call::Lease { lease: create_lease(), reason: Some("reason text".into()) },
        Call::Tool(create_tool()),
        Call::Status(create_hash(2)),
        Call::Scopes {},
    ];
    let mut lines = calls.map(round_trip_json).to_vec();
    lines.push(round_trip_json(ToolCallReport { is_error: true, response: create_hash(3) }));
    assert_lines("agent-calls.jsonl", &lines);
}

#[test]
fn agent_replies_keep_their_json() {
    let login = LeasedCredentials {
        host: "db.example.com".into(),
        port: 5432,
        dbname: "shop".into(),
        tls: true,
        ca: Some("certificate text".into()),
        user: "role-1".into(),
        password: String::from("test password").into(),
    };
    let scope = ScopeInfo { database: "shop".into(), scope: "orders".into(), writes: true, description: "text".into() };
    let reply = Reply {
        status: Status::Committed,
        more: true,
        message: Some("message text".into()),
        request: Some(create_hash(2)),
        receipt: Some(create_hash(3)),
        sqlstate: Some("23505".into()),
        row_count: Some(4),
        columns: Some(vec![Column { name: "id".into(), type_name: "int4".into() }]),
        rows: Some(create_raw_json("[[5]]")),
        ticket: Some(create_ticket()),
        login: Some(login),
        scopes: Some(vec![scope]),
    };
    assert_lines("agent-replies.jsonl", &[reply, Reply::default()].map(round_trip_json));
}
