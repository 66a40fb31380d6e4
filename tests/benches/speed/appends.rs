//! Single appends, compared with Tessera and with an axum handler that only reads the same requests.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::Duration,
};

use counterfoil_tests::{process::ReplicaProcess, receipts::ReceiptGenerator};

use crate::{
    load::{self, AppendEndpoint},
    measure::measure_medians,
    report::{Measurement, RowSink, format_rate},
};

const RUN_DURATION: Duration = Duration::from_millis(1500);

/// The targets for one number of concurrent connections.
struct AppendTarget {
    connection_count: usize,
    min_rate: f64,
    min_empty_handler_ratio: Option<f64>,
    min_tessera_ratio: f64,
}

const TARGETS: [AppendTarget; 3] = [
    AppendTarget { connection_count: 1, min_rate: 2e3, min_empty_handler_ratio: None, min_tessera_ratio: 5.0 },
    AppendTarget { connection_count: 64, min_rate: 42e3, min_empty_handler_ratio: Some(0.70), min_tessera_ratio: 4.0 },
    AppendTarget {
        connection_count: 1024,
        min_rate: 38e3,
        min_empty_handler_ratio: Some(0.75),
        min_tessera_ratio: 2.0,
    },
];

/// Measures single appends to `replica` for each of the `TARGETS`, and the latency of an append that returns a proof.
pub fn report_appends(
    replica: &ReplicaProcess,
    generator: ReceiptGenerator,
    tessera_url: Option<&str>,
    add_row: RowSink,
) {
    let (mut empty_handler, empty_handler_url) = start_empty_handler();
    let replica_endpoint = AppendEndpoint::from_replica(replica, "/v1/receipts");
    let empty_endpoint = AppendEndpoint { url: &empty_handler_url, path: "/add", token: &replica.token };
    let tessera_endpoint =
        tessera_url.map(|url| AppendEndpoint { url: url.trim_end_matches('/'), path: "/add", token: "none" });
    for target in TARGETS {
        let measure_endpoint = |endpoint| {
            load::post_receipts(endpoint, generator, target.connection_count, RUN_DURATION).requests_per_second
        };
        let endpoints = [Some(replica_endpoint), Some(empty_endpoint), tessera_endpoint];
        let [rate, empty_rate, tessera_rate] = measure_medians(|| endpoints.map(|side| side.map(measure_endpoint)));
        let rate = rate.expect("the replica was measured");
        let empty_rate = empty_rate.expect("the empty handler was measured");

        let label = format!("append, {} at once", target.connection_count);
        add_row(&label, Measurement::from_rate(rate, target.min_rate));
        if let Some(min_ratio) = target.min_empty_handler_ratio {
            let ratio = rate / empty_rate;
            let text = format!("{:.0}% of {}", 100.0 * ratio, format_rate(empty_rate));
            let measurement = Measurement::with_target(text, format!("{:.0}%", 100.0 * min_ratio), ratio / min_ratio);
            add_row(&format!("{label}, of the empty handler"), measurement);
        }
        if let Some(tessera_rate) = tessera_rate {
            let measurement = Measurement::from_comparison(rate, "its", tessera_rate, target.min_tessera_ratio);
            add_row(&format!("{label}, beside Tessera"), measurement);
        }
    }
    let proof_endpoint = AppendEndpoint::from_replica(replica, "/v1/receipts?proof=true");
    let latency = load::post_receipts(proof_endpoint, generator, 1, RUN_DURATION).median_latency;
    add_row("submit to proof in hand", Measurement::from_latency(latency, 1));
    // `wait` closes the handler's standard input, which makes it exit.
    empty_handler.wait().expect("wait for the empty handler");
}

/// Starts this program again as the empty handler, and returns the process and its URL.
fn start_empty_handler() -> (Child, String) {
    let mut command = Command::new(std::env::current_exe().expect("find the benchmark's executable"));
    command.arg("--empty-handler").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().expect("start the empty handler");
    let stdout = child.stdout.take().expect("standard output is a pipe");
    let url = BufReader::new(stdout).lines().next().and_then(Result::ok).expect("the empty handler prints its URL");
    (child, url)
}

/// Prints a URL, and serves `POST /add` there until standard input closes.
pub fn serve_empty_handler() {
    tokio::runtime::Runtime::new().expect("start a tokio runtime").block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("bind a free port");
        println!("http://{}", listener.local_addr().expect("read the listener's address"));
        let router = axum::Router::new().route("/add", axum::routing::post(async |_: bytes::Bytes| "ok"));
        tokio::spawn(axum::serve(listener, router).into_future());
        let _ = tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await;
    });
}
