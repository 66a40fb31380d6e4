//! Mints and redemptions on three replicas, compared with put-if-absent on three etcd nodes.
//!
//! Requests are signed before the timing starts, because requesters sign on their own machines.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use counterfoil_api::{BatchItem, BatchItemResponse, MintResponse};
use counterfoil_client::MintOptions;
use counterfoil_tests::{
    SetOnDrop,
    etcd::EtcdCluster,
    process::{Cluster, Signal},
    shard::{BlockingRequester, ShardFixture, UNLIMITED_REGISTER},
    softhsm::SoftHsm,
};
use counterfoil_verify::{Hash, shard::Redemption};
use serde::Serialize;

use crate::{
    etcd_baseline::measure_put_if_absent_rate,
    load::{self, LoadStats},
    measure::{
        ROUND_COUNT, compute_median, measure_duration, measure_median_duration, measure_medians, read_peak_megabytes,
        time_operation,
    },
    report::{Measurement, format_milliseconds, format_rate, print_row, print_table_header},
};

const REPLICA_COUNT: usize = 3;
const CLIENT_COUNT: usize = 256;
/// The number of capabilities in one throughput run.
const CAPABILITY_COUNT: usize = 20_000;
const BATCH_SIZE: usize = 64;
const BATCH_COUNT: usize = 500;
const FLOOD_THREAD_COUNT: u32 = 8;
/// The total requests per second of a flood, which is ten times the flooder's budget.
const FLOOD_RATE: u32 = 1000;

struct MintAndRedeemStats {
    mints: LoadStats,
    redemptions: LoadStats,
}

pub fn run_section() {
    print_table_header("Capabilities");
    let etcd = EtcdCluster::start(3);

    let embedded_shard = ShardFixture::start(REPLICA_COUNT);
    let key_file_rate = report_throughput("embedded", &embedded_shard, 0, &etcd);
    print_row("peak memory of that minter", format!("{} MB", read_peak_megabytes(&embedded_shard.cluster[0])));
    report_throughput("embedded, through another replica", &embedded_shard, 1, &etcd);
    report_batch_throughput(&embedded_shard);
    report_redemption_latency("embedded", &embedded_shard, 0);
    report_client_latencies(&embedded_shard);
    report_latency_under_flood(&embedded_shard);
    drop(embedded_shard);

    let mut etcd_shard = start_shard(&["--etcd", &etcd.format_endpoints()], &[]);
    report_throughput("on etcd", &etcd_shard, etcd_shard.find_minter_index(0), &etcd);
    report_redemption_latency("on etcd", &etcd_shard, etcd_shard.find_minter_index(0));
    report_fault_latencies(&mut etcd_shard);
    drop(etcd_shard);
    drop(etcd);

    report_custody_throughput("2-of-3 FROST", &start_shard(&[], &["--custody", "frost"]), key_file_rate);

    let hsm = SoftHsm::start();
    let hsm_cluster = Cluster::start_with(REPLICA_COUNT, |_, data_directory, join_flags| {
        hsm.start_replica(data_directory, "127.0.0.1:0", join_flags)
    });
    let hsm_shard = ShardFixture::from_cluster(hsm_cluster, &["--custody", "pkcs11:shard"]);
    report_custody_throughput("SoftHSM", &hsm_shard, key_file_rate);
}

/// Measures only the operations that wait for a sync.
pub fn report_writes() {
    let etcd = EtcdCluster::start(3);
    for (label, serve_flags) in [("embedded", &[][..]), ("on etcd", &["--etcd", &etcd.format_endpoints()])] {
        let shard = start_shard(serve_flags, &[]);
        report_throughput(label, &shard, shard.find_minter_index(0), &etcd);
        report_redemption_latency(label, &shard, shard.find_minter_index(0));
    }
}

fn start_shard(serve_flags: &[&str], create_flags: &[&str]) -> ShardFixture {
    ShardFixture::from_cluster(Cluster::start(REPLICA_COUNT, serve_flags), create_flags)
}

/// Compares mints and redemptions through one replica with `etcd`. Returns the mints per second.
fn report_throughput(label: &str, shard: &ShardFixture, replica_index: usize, etcd: &EtcdCluster) -> f64 {
    let [mint_rate, redemption_rate, etcd_rate] = measure_medians(|| {
        let stats = mint_and_redeem(shard, replica_index, CLIENT_COUNT, CAPABILITY_COUNT);
        let etcd_rate = measure_put_if_absent_rate(etcd, CLIENT_COUNT);
        [stats.mints.requests_per_second, stats.redemptions.requests_per_second, etcd_rate]
    });
    for (operation, rate) in [("mints", mint_rate), ("redemptions", redemption_rate)] {
        print_row(format!("{operation}, {label}"), Measurement::from_comparison(rate, "etcd's", etcd_rate, 2.0));
    }
    mint_rate
}

/// Compares the mints of `shard` with `key_file_rate`, the mints per second of a shard whose key is in a file.
fn report_custody_throughput(label: &str, shard: &ShardFixture, key_file_rate: f64) {
    let [rate] =
        measure_medians(|| [mint_and_redeem(shard, 0, CLIENT_COUNT, CAPABILITY_COUNT).mints.requests_per_second]);
    print_row(format!("mints, {label}"), Measurement::from_comparison(rate, "a key file's", key_file_rate, 0.5));
}

fn report_redemption_latency(label: &str, shard: &ShardFixture, replica_index: usize) {
    let latency = mint_and_redeem(shard, replica_index, 1, 300).redemptions.median_latency;
    print_row(format!("one client's redemption, {label}"), Measurement::from_latency(latency, 3));
}

/// Mints `capability_count` capabilities, and then redeems all of them.
fn mint_and_redeem(
    shard: &ShardFixture,
    replica_index: usize,
    client_count: usize,
    capability_count: usize,
) -> MintAndRedeemStats {
    let key = shard.create_requester(0).key;
    let mint_requests = (0..capability_count).map(|number| build_mint_options(number).sign_request(&key));
    let (mints, mint_responses) = post_all(shard, replica_index, "/v1/capabilities", client_count, mint_requests);
    let redemption_requests = mint_responses.into_iter().map(|body| {
        let MintResponse { grant, .. } = serde_json::from_slice(&body).expect("parse a mint response");
        Redemption::new(&key, grant.clone(), grant.request, &format!("{:032x}", rand::random::<u128>()))
    });
    let (redemptions, _) = post_all(shard, replica_index, "/v1/redemptions", client_count, redemption_requests);
    MintAndRedeemStats { mints, redemptions }
}

/// Measures mints and redemptions through `/v1/batch`, with `CLIENT_COUNT` items in flight.
fn report_batch_throughput(shard: &ShardFixture) {
    let key = shard.create_requester(0).key;
    // Returns the items per second, and the response bodies.
    let send_items = |items: Vec<BatchItem>| {
        let (stats, bodies) = post_all(shard, 0, "/v1/batch", CLIENT_COUNT / BATCH_SIZE, items.chunks(BATCH_SIZE));
        (stats.requests_per_second * BATCH_SIZE as f64, bodies)
    };
    let build_mint_item = |number| BatchItem::Mint(build_mint_options(number).sign_request(&key));
    let build_redeem_item = |response: BatchItemResponse| {
        let MintResponse { grant, .. } = serde_json::from_str(response.body.get()).expect("parse a mint response");
        BatchItem::Redeem { shard: None, redemption: Redemption::new(&key, grant.clone(), grant.request, "first") }
    };
    let (mint_rate, mint_bodies) = send_items((0..BATCH_SIZE * BATCH_COUNT).map(build_mint_item).collect());
    let (redemption_rate, redemption_bodies) =
        send_items(parse_item_responses(&mint_bodies).map(build_redeem_item).collect());
    assert!(
        parse_item_responses(&redemption_bodies).all(|response| response.status == 201),
        "a batched redemption failed"
    );
    print_row(
        format!("mints; redemptions, embedded, {BATCH_SIZE} to a request"),
        format!("{}; {}", format_rate(mint_rate), format_rate(redemption_rate)),
    );
}

fn parse_item_responses(bodies: &[Vec<u8>]) -> impl Iterator<Item = BatchItemResponse<'_>> {
    bodies.iter().flat_map(|body| serde_json::from_slice::<Vec<_>>(body).expect("parse a batch response"))
}

fn build_mint_options(number: usize) -> MintOptions {
    MintOptions::new(Hash::digest(number.to_be_bytes()))
}

/// Serializes all `bodies`, and then posts them to one replica. Also returns the response bodies.
fn post_all(
    shard: &ShardFixture,
    replica_index: usize,
    path: &str,
    client_count: usize,
    bodies: impl Iterator<Item = impl Serialize>,
) -> (LoadStats, Vec<Vec<u8>>) {
    let token = &shard.cluster[0].token;
    let build_request = |body| {
        let json = serde_json::to_string(&body).expect("serialize a request");
        let length = json.len();
        format!(
            "POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n{json}"
        )
        .into_bytes()
    };
    load::send_all(&shard.cluster[replica_index].url, client_count, bodies.map(build_request).collect())
}

/// Measures a mint and a redemption through the command line, and through the client library.
fn report_client_latencies(shard: &ShardFixture) {
    fs::write(shard.cluster.path("request.json"), "{}").expect("write the request");
    let run_command = |args: &[&str]| shard.run_as_requester(0, args).expect_success();
    let mut mint_latencies = Vec::new();
    let mut redeem_latencies = Vec::new();
    for _ in 0..21 {
        let (mint_latency, capability) = time_operation(|| run_command(&["mint", "--request", "request.json"]));
        mint_latencies.push(mint_latency);
        fs::write(shard.cluster.path("capability"), capability).expect("write the capability");
        let redeem_latency = measure_duration(|| run_command(&["redeem", "capability", "--request", "request.json"]));
        redeem_latencies.push(redeem_latency);
    }
    let medians = [mint_latencies, redeem_latencies].map(compute_median);
    print_row("`mint`; `redeem`", medians.map(format_milliseconds).join("; "));

    let requester = shard.create_requester(0);
    let library_latency = measure_median_duration(301, || {
        let capability = requester.mint("a request");
        assert_eq!(requester.redeem(&capability, "first"), "redeemed");
    });
    print_row("mint and redeem with the Rust client, verifying both proofs", format_milliseconds(library_latency));
}

/// Compares one requester's p99 mint latency with and without a flood from another requester.
fn report_latency_under_flood(shard: &ShardFixture) {
    let client_table = shard.build_requester_table("client", r#"["capability"]"#, "1000000000/s");
    let flooder_table = shard.build_requester_table("flooder", r#"["capability"]"#, "100/s");
    // A lockout would reject the flood before its signatures are verified, so the violation limit is unreachable.
    let settings = format!("{UNLIMITED_REGISTER}lockout.strikes = 1000000000\n{client_table}{flooder_table}");
    shard.set_register("main", &settings).expect_success();
    let key = shard.create_requester(0).key;
    let flooder = shard.create_named_requester("flooder", 0);
    let measure_p99_latency = |flood_thread_count: u32| {
        let is_finished = AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop_guard = SetOnDrop(&is_finished);
            for _ in 0..flood_thread_count {
                scope.spawn(|| send_flood(&flooder, FLOOD_RATE / FLOOD_THREAD_COUNT, &is_finished));
            }
            let requests = (0..3000).map(|_| MintOptions::new(Hash::default()).sign_request(&key));
            let (stats, _) = post_all(shard, 0, "/v1/capabilities", 1, requests);
            stats.p99_latency
        })
    };
    let [idle_latency, flood_latency] = measure_medians(|| [0, FLOOD_THREAD_COUNT].map(measure_p99_latency));
    let ratio = flood_latency.div_duration_f64(idle_latency);
    let text = format!("{}: {ratio:.1}× the usual", format_milliseconds(flood_latency));
    print_row(
        "a mint's p99 while another requester floods at 10× its budget",
        Measurement::with_target(text, "2×", 2.0 / ratio),
    );
}

/// Sends mint requests at `requests_per_second` until `is_finished` is set.
fn send_flood(flooder: &BlockingRequester, requests_per_second: u32, is_finished: &AtomicBool) {
    let start = Instant::now();
    let mut sent_count = 0;
    while !is_finished.load(Ordering::Relaxed) {
        // Most of these requests are throttled.
        let _ = flooder.try_mint(&MintOptions::new(Hash::default()));
        sent_count += 1;
        let next_send_offset = Duration::from_secs(sent_count) / requests_per_second;
        thread::sleep(next_send_offset.saturating_sub(start.elapsed()));
    }
}

fn report_fault_latencies(shard: &mut ShardFixture) {
    let kill_latency = measure_worst_failover(shard, Signal::KILL);
    let pause_latency = measure_worst_failover(shard, Signal::STOP);
    let refusal_latency = measure_worst_refusal(shard);
    print_row("refusal without a majority, worst of three", Measurement::from_latency(refusal_latency, 2000));
    for (fault, latency) in [("killed", kill_latency), ("paused", pause_latency)] {
        print_row(
            format!("a standby answers after the minter is {fault}, worst of three"),
            Measurement::from_latency(latency, 5000),
        );
    }
}

/// Returns the longest time that a redemption at a standby takes after the minter receives `signal`.
fn measure_worst_failover(shard: &mut ShardFixture, signal: Signal) -> Duration {
    let mut worst_latency = Duration::ZERO;
    for _ in 0..ROUND_COUNT {
        shard.wait_until_all_voting();
        let capability = shard.create_requester(0).mint("a request");
        let minter_index = shard.find_minter_index(0);
        let standby_index = (minter_index + 1) % REPLICA_COUNT;
        shard.cluster.replicas[minter_index].send_signal(signal);
        let (latency, result) = time_operation(|| shard.create_requester(standby_index).redeem(&capability, "first"));
        assert_eq!(result, "redeemed");
        worst_latency = worst_latency.max(latency);
        shard.cluster.replicas[minter_index].restart();
    }
    worst_latency
}

/// Returns the longest time that a replica takes to refuse a redemption while both other replicas are paused.
fn measure_worst_refusal(shard: &mut ShardFixture) -> Duration {
    let mut worst_latency = Duration::ZERO;
    for replica_index in 0..REPLICA_COUNT {
        shard.wait_until_all_voting();
        let capability = shard.create_requester(replica_index).mint("a request");
        signal_other_replicas(shard, replica_index, Signal::STOP);
        let (latency, result) =
            time_operation(|| shard.create_requester(replica_index).try_redeem(&capability, "first"));
        assert!(result.is_err(), "replica {replica_index} redeemed a capability without a majority");
        worst_latency = worst_latency.max(latency);
        signal_other_replicas(shard, replica_index, Signal::CONT);
    }
    worst_latency
}

fn signal_other_replicas(shard: &mut ShardFixture, replica_index: usize, signal: Signal) {
    for offset in 1..REPLICA_COUNT {
        shard.cluster.replicas[(replica_index + offset) % REPLICA_COUNT].send_signal(signal);
    }
}
