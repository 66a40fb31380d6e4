//! The scope that each route requires.

use std::collections::BTreeMap;

use counterfoil_api::ErrorCode::{self, InvalidRequest, NotFound, UnsupportedMediaType};
use counterfoil_verify::Hash;
use reqwest::{Method, blocking::Response};
use serde_json::{Value, json};

use crate::support::{SingleReplica, expect_json, expect_problem};

const PUBLIC: &[&str] = &[];
const READ: &[&str] = &["read"];
const WRITE: &[&str] = &["write"];
const READ_AND_WRITE: &[&str] = &["read", "write"];
const ADMIN: &[&str] = &["admin"];

/// The result of an authorized [`call_route`]: status 200, or the code of a problem document.
///
/// That request has no body and names nothing that exists, so many routes reject it after authorizing it.
type AuthorizedResult = Result<(), ErrorCode>;

/// Every route of the OpenAPI document, with its required scopes and its result for an authorized caller.
const ROUTES: &[(&str, &[&str], AuthorizedResult)] = &[
    ("GET /healthz", PUBLIC, Ok(())),
    ("POST /add-checkpoint", PUBLIC, Err(NotFound)),
    ("POST /v1/receipts", WRITE, Err(UnsupportedMediaType)),
    ("GET /v1/receipts", READ, Ok(())),
    ("GET /v1/receipts/{id}", READ, Err(NotFound)),
    ("GET /v1/receipts/{id}/proof", READ, Err(NotFound)),
    ("GET /v1/status", READ, Ok(())),
    ("GET /v1/policy", READ, Ok(())),
    ("GET /v1/records", READ, Ok(())),
    ("GET /v1/feeds", READ, Ok(())),
    ("GET /v1/feeds/{feed}/entries", READ, Err(InvalidRequest)),
    ("GET /v1/feeds/{feed}/fork", READ, Err(NotFound)),
    ("GET /feeds/{feed}/checkpoint", READ, Err(NotFound)),
    ("GET /feeds/{feed}/tile/{path}", READ, Err(NotFound)),
    ("GET /v1/counts", READ, Ok(())),
    ("GET /v1/heads", READ, Ok(())),
    ("GET /v1/placements", READ, Ok(())),
    ("GET /v1/export", READ, Ok(())),
    ("GET /v1/tail", READ, Ok(())),
    ("GET /v1/cases", READ, Ok(())),
    ("POST /v1/cases", READ_AND_WRITE, Err(InvalidRequest)),
    ("GET /v1/cases/{id}", READ, Err(NotFound)),
    ("POST /v1/cases/{id}", READ_AND_WRITE, Err(InvalidRequest)),
    ("GET /v1/feeds/{feed}/entries/{index}", READ, Err(NotFound)),
    ("GET /v1/feeds/{feed}/entries/{index}/proof", READ, Err(NotFound)),
    ("POST /v1/capabilities", WRITE, Err(InvalidRequest)),
    ("POST /v1/redemptions", WRITE, Err(InvalidRequest)),
    ("POST /v1/batch", WRITE, Err(InvalidRequest)),
    ("POST /v1/pipe/send", WRITE, Err(InvalidRequest)),
    ("GET /v1/pipe/inbox/{who}", READ, Err(NotFound)),
    ("GET /v1/traces/{id}", READ, Err(NotFound)),
    ("GET /v1/shards/{shard}", READ, Err(NotFound)),
    ("GET /v1/shards/{shard}/signer", READ, Err(NotFound)),
    ("POST /v1/shards/{shard}/directives", WRITE, Err(InvalidRequest)),
    ("POST /v1/shards/{shard}/plan", ADMIN, Err(InvalidRequest)),
    ("POST /v1/shards/{shard}/post-check", ADMIN, Err(NotFound)),
    ("POST /v1/activations", ADMIN, Err(InvalidRequest)),
    ("GET /metrics", READ, Ok(())),
    ("GET /v1/tokens", ADMIN, Ok(())),
    ("POST /v1/tokens", ADMIN, Err(InvalidRequest)),
    ("DELETE /v1/tokens/{name}", ADMIN, Err(NotFound)),
    ("POST /v1/records", ADMIN, Err(InvalidRequest)),
    ("POST /v1/rotation", ADMIN, Err(InvalidRequest)),
];

/// Returns the operations in the replica's OpenAPI document, keyed by `METHOD /path`.
fn fetch_documented_operations(replica: &SingleReplica) -> BTreeMap<String, Value> {
    let document = expect_json(call_route(replica, "GET /openapi.json", None), 200);
    let mut operations = BTreeMap::new();
    for (path, path_item) in document["paths"].as_object().unwrap() {
        for (method, operation) in path_item.as_object().unwrap() {
            if operation["responses"].is_object() {
                operations.insert(format!("{} {path}", method.to_uppercase()), operation.clone());
            }
        }
    }
    operations
}

/// Sends a request without a body to `route`. Each path parameter is 64 zeros, a valid hash, name and index.
fn call_route(replica: &SingleReplica, route: &str, token: Option<&str>) -> Response {
    let (method, path_template) = route.split_once(' ').unwrap();
    let method: Method = method.parse().unwrap();
    let zeros = "0".repeat(64);
    let segments: Vec<_> =
        path_template.split('/').map(|segment| if segment.starts_with('{') { &zeros } else { segment }).collect();
    let mut request = replica.build_anonymous_request(method, &segments.join("/"));
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    request.send().unwrap()
}

#[track_caller]
fn assert_authorized(response: Response, expected_result: &AuthorizedResult) {
    match expected_result {
        Ok(()) => assert_eq!(response.status(), 200, "{}", response.url()),
        Err(code) => {
            expect_problem(response, code.http_status(), code.clone());
        }
    }
}

/// Calls every route with each kind of token. `is_made_public` selects the routes that `serve_flags` make public.
fn check_every_route(serve_flags: &[&str], is_made_public: impl Fn(&str) -> bool) {
    let replica = SingleReplica::start(serve_flags);
    let scoped_tokens = [READ, WRITE, READ_AND_WRITE, ADMIN]
        .map(|scopes| (scopes, replica.create_token(&format!("{}-only", scopes.join("-")), &scopes.join(","))));
    let revoked_token = replica.create_token("revoked", "admin");
    replica.run_cli(["token", "revoke", "revoked"]).expect_success();
    // The log contains this hash, so any reader knows it.
    let admin_token_hash = Hash::digest(&replica.token).to_string();
    let invalid_tokens = [None, Some("cft_unknown"), Some(&revoked_token), Some(&admin_token_hash)];

    let mut operations = fetch_documented_operations(&replica);
    for (route, default_scopes, authorized_result) in ROUTES {
        let operation = operations.remove(*route).unwrap_or_else(|| panic!("{route} is not in /openapi.json"));
        let is_documented_as_public = operation["security"] == json!([{}]);
        assert_eq!(is_documented_as_public, *default_scopes == PUBLIC, "the documented security of {route}");

        let required_scopes = if is_made_public(route) { PUBLIC } else { *default_scopes };
        for token in invalid_tokens {
            let response = call_route(&replica, route, token);
            if required_scopes == PUBLIC {
                assert_authorized(response, authorized_result);
            } else {
                let challenge = response.headers().get("www-authenticate").cloned();
                expect_problem(response, 401, ErrorCode::Unauthenticated);
                assert_eq!(challenge.unwrap(), "Bearer");
            }
        }
        for (scopes, token) in &scoped_tokens {
            let response = call_route(&replica, route, Some(token));
            if *scopes == ADMIN || required_scopes.iter().all(|scope| scopes.contains(scope)) {
                assert_authorized(response, authorized_result);
            } else {
                expect_problem(response, 403, ErrorCode::Forbidden);
            }
        }
    }
    assert!(operations.is_empty(), "ROUTES lacks {:?}", operations.keys());
}

#[test]
fn every_route_requires_exactly_its_scope() {
    check_every_route(&[], |_| false);
}

#[test]
fn public_feeds_flag_exposes_only_checkpoints_and_tiles() {
    check_every_route(&["--public-feeds"], |route| route.starts_with("GET /feeds/"));
}
