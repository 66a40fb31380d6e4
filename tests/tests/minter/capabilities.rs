//! Minting and redeeming: what a capability is bound to, and each reason for which it is refused.

use std::thread;

use counterfoil_api::{ErrorCode, now};
use counterfoil_client::{Error as ClientError, MintOptions};
use counterfoil_tests::{
    process::{EXIT_REFUSED, EXIT_USAGE, EXIT_VERIFICATION_FAILED, wait_for_convergence},
    shard::{BlockingRequester, RUNTIME, ShardFixture, retry_while_unavailable},
    wait_until,
};
use counterfoil_verify::{
    Error as VerifyError, Hash, Policy, Proof, SignedCheckpoint, SigningKey,
    leaf::Time,
    receipt,
    shard::{Capability, EpochNumber, Grant, Redemption},
    text::encode_base64,
};
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{build_mint_options, expect_error_code, list_decisions, redeem_capability, write_file};

const RACING_ATTEMPT_COUNT: usize = 24;
const MAX_BATCH_ITEMS: usize = 256;

#[test]
fn the_command_line_mints_through_one_replica_and_redeems_once_through_another() {
    let shard = ShardFixture::start(3);
    write_file(&shard, "request.json", r#"{"action": "refund", "order": 1042}"#);
    // The same request as a Windows editor saves it: UTF-16 with a byte order mark, CRLF, and another key order.
    let reformatted_request = "\u{feff}{\r\n \"order\": 1042,\r\n \"action\": \"refund\"\r\n}\r\n";
    let utf16_request: Vec<_> = reformatted_request.encode_utf16().flat_map(u16::to_le_bytes).collect();
    write_file(&shard, "utf16.json", utf16_request);
    let other_request = r#"{"action": "refund", "order": 1043}"#;
    write_file(&shard, "other.json", other_request);
    let capability = shard.run_as_requester(1, &["mint", "--request", "request.json"]).expect_success();
    write_file(&shard, "capability", capability.replace('\n', "\r\n"));

    let run_verify = |args: &[&str]| shard.cluster.run_offline([&["verify"], args].concat());
    run_verify(&["capability", "--request", "utf16.json"]).assert_exit_code(0).assert_output_contains("unspent");
    run_verify(&["capability", "--request", "other.json"])
        .assert_exit_code(EXIT_VERIFICATION_FAILED)
        .assert_output_contains(&receipt::id(other_request.as_bytes()).unwrap().to_string());

    let run_redeem = |replica_index, request_file, flags: &[&str]| {
        shard.run_as_requester(replica_index, &[&["redeem", "capability", "--request", request_file], flags].concat())
    };
    run_redeem(2, "other.json", &["--attempt", "attempt-1", "--json"])
        .assert_problem(EXIT_REFUSED, ErrorCode::OtherRequest);
    write_file(&shard, "redemption", run_redeem(2, "utf16.json", &["--attempt", "attempt-1"]).expect_success());
    run_verify(&["redemption"]).assert_exit_code(0).assert_output_contains("attempt-1");
    run_redeem(0, "request.json", &[]).assert_exit_code(EXIT_REFUSED).assert_output_contains("spent:");
    let repeat = run_redeem(1, "request.json", &["--attempt", "attempt-1", "--json"]).assert_exit_code(0);
    assert_eq!(repeat.parse_json()["repeat"], true);
    // A redemption's proof is not a capability, and the error names the command that prints one.
    shard
        .run_as_requester(0, &["redeem", "redemption", "--request", "request.json"])
        .assert_exit_code(EXIT_USAGE)
        .assert_output_contains("`counterfoil mint`");

    wait_for_convergence(&shard.cluster.replicas);
    let replica = &shard.cluster[2];
    for (kind, expected_count) in [("redemption", "1"), ("receipt", "0")] {
        let count = replica.run_cli(["query", "--count", "--kind", kind]).expect_success();
        assert_eq!(count.trim(), expected_count, "{kind}");
    }
    replica.run_cli(["audit", &replica.url, "--policy", "pinned.policy"]).assert_exit_code(0);
    replica.run_cli(["query", "--kind", "mint", "--bundle", "bundle"]).expect_success();
    run_verify(&["bundle"]).assert_exit_code(0);
    shard.cluster[1]
        .run_cli(["status"])
        .assert_exit_code(0)
        .assert_output_contains("main   1      1      active  replica-1");
    let metrics = replica.http_get("/metrics").text().unwrap();
    for sample in [
        r#"shard_epoch{shard="main"} 1"#,
        r#"shard_state{shard="main",state="active"} 1"#,
        r#"refusals_total{code="other_request"} 1"#,
    ] {
        assert!(metrics.contains(sample), "{sample} is not in {metrics}");
    }
}

#[test]
fn each_refusal_has_its_own_code_and_is_logged_as_a_decision() {
    let shard = ShardFixture::start(3);
    shard.create_shard("other", &["--minter", "replica-2"]);
    let requester = shard.create_requester(2);
    let other_key = SigningKey::from_seed("client", &[7; 32]).unwrap();
    let capability = requester.mint("a request");
    let spent = requester.mint("another");
    let short_ttl = MintOptions { ttl_seconds: 1, ..build_mint_options() };
    let expired = retry_while_unavailable(|| requester.try_mint(&short_ttl)).unwrap();
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));
    wait_until("the capability to expire", || now() > expired.grant().expires);

    let grant = capability.grant();
    let sign_grant = |key: &SigningKey, grant: &Grant| Redemption::new(key, grant.clone(), grant.request, "second");
    let sign_altered_grant = |alter: fn(&mut Grant)| {
        let mut altered_grant = grant.clone();
        alter(&mut altered_grant);
        sign_grant(&requester.key, &altered_grant)
    };
    let for_other_request = Redemption::new(&requester.key, grant.clone(), Hash::digest("another"), "second");
    let with_other_holder = Grant { holder: other_key.verifier().clone(), ..grant.clone() };
    let cases = [
        (ErrorCode::Spent, "main", sign_grant(&requester.key, spent.grant())),
        (ErrorCode::Expired, "main", sign_grant(&requester.key, expired.grant())),
        (ErrorCode::OtherRequest, "main", for_other_request),
        (ErrorCode::OtherHolder, "main", sign_grant(&other_key, grant)),
        (ErrorCode::WrongShard, "other", sign_grant(&requester.key, grant)),
        (ErrorCode::StaleEpoch, "main", sign_altered_grant(|grant| grant.epoch = EpochNumber(2))),
        (ErrorCode::StaleToken, "main", sign_altered_grant(|grant| grant.record = Hash::digest("overruled"))),
        (ErrorCode::UnknownCapability, "main", sign_altered_grant(|grant| grant.expires.0 += 1)),
        (ErrorCode::UnknownCapability, "main", sign_altered_grant(|grant| grant.request = Hash::digest("altered"))),
        (ErrorCode::UnknownCapability, "main", sign_grant(&other_key, &with_other_holder)),
    ];
    for (expected_code, shard_name, redemption) in cases {
        let previous_count = list_decisions(&shard.cluster[2], &expected_code).len();
        let result = retry_while_unavailable(|| RUNTIME.block_on(requester.client.redeem_at(shard_name, &redemption)));
        assert_eq!(expect_error_code(result), expected_code);
        let decisions = list_decisions(&shard.cluster[2], &expected_code);
        assert_eq!(decisions.len(), previous_count + 1, "{expected_code}");
        assert_eq!(decisions[0]["outcome"], "refused");
        assert_eq!(decisions[0]["attempt"], "second");
    }
    assert_eq!(redeem_capability(&requester, &capability, "third"), Ok(()), "a refusal must not spend the capability");
}

#[test]
fn only_the_named_holder_can_redeem_a_capability() {
    let shard = ShardFixture::start(1);
    let requester = shard.create_requester(0);
    let holder = BlockingRequester { key: SigningKey::from_seed("sink", &[9; 32]).unwrap(), ..requester.clone() };
    let options = MintOptions { holder: Some(holder.key.verifier().clone()), ..build_mint_options() };
    let capability = retry_while_unavailable(|| requester.try_mint(&options)).unwrap();
    assert_eq!(redeem_capability(&requester, &capability, "first"), Err(ErrorCode::OtherHolder));
    assert_eq!(redeem_capability(&holder, &capability, "first"), Ok(()));
}

/// Sends [`RACING_ATTEMPT_COUNT`] concurrent attempts, and returns the index and entry id of each that succeeds.
fn race_redemptions(requesters: &[BlockingRequester], capability: &Capability) -> Vec<(usize, Hash)> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (index, requester) in requesters.iter().cycle().take(RACING_ATTEMPT_COUNT).enumerate() {
            let attempt = index.to_string();
            threads.push(scope.spawn(move || retry_while_unavailable(|| requester.try_redeem(capability, &attempt))));
        }
        let mut successes = Vec::new();
        for (index, thread) in threads.into_iter().enumerate() {
            match thread.join().unwrap() {
                Ok(redeemed) => successes.push((index, redeemed.id())),
                failure => assert_eq!(expect_error_code(failure), ErrorCode::Spent),
            }
        }
        successes
    })
}

#[test]
fn one_of_many_concurrent_attempts_succeeds_and_only_it_can_be_repeated() {
    let shard = ShardFixture::start(3);
    let requesters = [0, 1, 2].map(|replica_index| shard.create_requester(replica_index));
    let capability = requesters[0].mint("a request");
    let successes = race_redemptions(&requesters, &capability);
    assert_eq!(successes.len(), 1);
    assert_eq!(race_redemptions(&requesters, &capability), successes);
}

#[test]
fn an_offline_proof_needs_the_owners_record_and_a_majority_of_the_group() {
    let shard = ShardFixture::start(3);
    let policy = shard.read_policy();
    let unrelated_policy = ShardFixture::start(1).read_policy();
    let requester = shard.create_requester(0);
    let proof = requester.mint("a request").proof().clone();
    assert_eq!(policy.verify(&proof).unwrap().grant().unwrap().request, Hash::digest("a request"));

    // Keep the feed's signature and one cosignature.
    let signatures = proof.checkpoint.note().signatures[..2].to_vec();
    let checkpoint = SignedCheckpoint::new(proof.checkpoint.origin(), proof.checkpoint.head(), signatures);
    let error = policy.verify(&Proof { checkpoint, ..proof.clone() }).unwrap_err();
    assert!(matches!(error, VerifyError::NoQuorum { .. }), "{error:?}");
    let error = unrelated_policy.verify(&proof).unwrap_err();
    assert!(matches!(error, VerifyError::UnknownLog(_)), "{error:?}");

    // The owners alone, including former ones, must not be able to name a group without the policy's witnesses.
    let policy_text = policy.to_string();
    let owner_lines: Vec<_> = policy_text.lines().filter(|line| line.starts_with('#')).collect();
    let other_witness = &unrelated_policy.witnesses()[0].key;
    let other_witness_policy: Policy =
        format!("{}\nwitness w {other_witness}\nquorum w\n", owner_lines.join("\n")).parse().unwrap();
    let error = other_witness_policy.verify(&proof).unwrap_err();
    assert!(matches!(error, VerifyError::NoQuorum { .. }), "{error:?}");

    let requester = BlockingRequester { client: requester.client.with_policy(unrelated_policy), key: requester.key };
    let error = retry_while_unavailable(|| requester.try_mint(&build_mint_options())).unwrap_err();
    assert!(matches!(error, ClientError::Verification(VerifyError::UnknownLog(_))), "{error:?}");
}

/// The signed texts are built by hand from docs/formats.md, as a client in another language would build them.
#[test]
fn the_documented_formats_suffice_to_mint_and_redeem() {
    let shard = ShardFixture::start(1);
    let key = shard.create_requester(0).key;
    let holder = key.verifier();
    let digest = Hash::digest("a request");
    let time = now();
    let sign_text = |text: &str| encode_base64(key.sign_bytes(text.as_bytes()));
    let post_json = |path, body: Value| -> Value {
        let response = shard.cluster[0].build_request(Method::POST, path).json(&body).send().unwrap();
        assert_eq!(response.status(), 201);
        response.json().unwrap()
    };

    let request_text =
        format!("counterfoil/sign/v1\nmain\nclient\ncapability\n{}\nn-1\n\ncapability {digest} {holder} 60\n", time.0);
    let request = json!({
        "shard": "main",
        "requester": "client",
        "purpose": "capability",
        "time": time,
        "nonce": "n-1",
        "payload": {"capability": {"request": digest, "holder": holder, "ttl_seconds": 60}},
        "signature": sign_text(&request_text),
    });
    let grant = post_json("/v1/capabilities", request)["grant"].take();

    let record_id = grant["record"].as_str().unwrap();
    let Time(expires_ms) = grant["expires"].as_str().unwrap().parse().unwrap();
    let request_id = Hash::digest(request_text);
    let grant_id = Hash::digest(format!(
        "counterfoil/grant/v1\nmain\n1\n{record_id}\n1\n{request_id}\n{digest}\n{holder}\n{expires_ms}\n"
    ));
    let signature = sign_text(&format!("counterfoil/redeem/v1\n{grant_id}\n{digest}\nfirst\n"));
    let redemption = json!({"grant": grant, "request": digest, "attempt": "first", "signature": signature});
    assert_eq!(post_json("/v1/redemptions", redemption)["repeat"], false);
}

#[test]
fn each_request_of_a_batch_gets_its_own_response_and_a_capability_is_still_spent_once() {
    let shard = ShardFixture::start(1);
    let requester = shard.create_requester(0);
    let capability = requester.mint("a request");
    let digest = capability.grant().request;
    let BlockingRequester { client, key } = requester;
    let (results, minted) = RUNTIME.block_on(async {
        let client = client.batching();
        let attempts = [(digest, "a"), (Hash::default(), "b"), (digest, "c"), (digest, "not an id")];
        let redemptions = attempts.map(|(digest, attempt)| client.redeem(&key, &capability, digest, attempt));
        let options = MintOptions::new(digest);
        tokio::join!(join_all(redemptions), client.mint(&key, &options))
    });
    assert_eq!(minted.unwrap().grant().request, digest);
    let codes: Vec<_> = results.iter().map(|result| result.as_ref().err().map(ClientError::to_code_string)).collect();
    let codes: Vec<_> = codes.iter().map(Option::as_deref).collect();
    assert!(
        codes == [None, Some("other_request"), Some("spent"), Some("invalid_request")]
            || codes == [Some("spent"), Some("other_request"), None, Some("invalid_request")],
        "{codes:?}"
    );

    let item = json!({"redeem": {"redemption": Redemption::new(&key, capability.grant().clone(), digest, "d")}});
    let post_batch = |item_count| {
        shard.cluster[0].build_request(Method::POST, "/v1/batch").json(&vec![&item; item_count]).send().unwrap()
    };
    for (item_count, expected_status) in [(0, 200), (MAX_BATCH_ITEMS, 200), (MAX_BATCH_ITEMS + 1, 413)] {
        assert_eq!(post_batch(item_count).status(), expected_status, "{item_count} items");
    }
    assert_eq!(post_batch(1).json::<Value>().unwrap()[0]["body"]["code"], "spent");
}
