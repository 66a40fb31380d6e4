//! A running replica, and an HTTP client for it.

use std::{fs, time::Duration};

use counterfoil_log::{ADMIN_TOKEN_FILE, ReplicaOptions};
use counterfoil_server::{Config, Server};
use reqwest::{RequestBuilder, StatusCode};
use serde_json::Value;
use tempfile::TempDir;

pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// The status and JSON body of a response.
#[derive(Debug, PartialEq)]
pub struct JsonResponse {
    pub status: StatusCode,
    pub body: Value,
}

/// A replica on a free loopback port, with a temporary data directory.
pub struct TestReplica {
    pub server: Server,
    pub admin_token: String,
    http_client: reqwest::Client,
    directory: TempDir,
}

impl TestReplica {
    pub async fn start() -> Self {
        Self::start_with_options(ReplicaOptions::new(counterfoil_api::now)).await
    }

    pub async fn start_with_options(replica_options: ReplicaOptions) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), replica_options).await
    }

    async fn start_in(directory: TempDir, replica_options: ReplicaOptions) -> Self {
        let server = Server::start(Config { replica_options, ..Config::new(directory.path()) }).await.unwrap();
        let admin_token = fs::read_to_string(directory.path().join(ADMIN_TOKEN_FILE)).unwrap().trim().into();
        let http_client = reqwest::Client::builder().no_proxy().timeout(TEST_TIMEOUT).build().unwrap();
        Self { server, admin_token, http_client, directory }
    }

    /// Stops the replica, and starts it again from its data directory with the default options.
    pub async fn restart(self) -> Self {
        let replica = std::sync::Arc::downgrade(self.server.replica());
        self.server.stop().await.unwrap();
        // The directory's lock is released when the last cancelled task drops the replica.
        wait_until(async || replica.strong_count() == 0).await;
        Self::start_in(self.directory, ReplicaOptions::new(counterfoil_api::now)).await
    }

    pub async fn stop(self) {
        self.server.stop().await.unwrap();
    }

    /// Builds a request that has no token yet.
    pub fn build_request(&self, method: reqwest::Method, path: &str) -> RequestBuilder {
        self.http_client.request(method, format!("{}{path}", self.server.url()))
    }

    /// Sends a GET with the admin token, and returns the body of its 200 response.
    pub async fn get_json(&self, path: &str) -> Value {
        let response =
            send_request(self.build_request(reqwest::Method::GET, path).bearer_auth(&self.admin_token)).await;
        assert_eq!(response.status, StatusCode::OK, "{response:?}");
        response.body
    }
}

pub async fn send_request(request: RequestBuilder) -> JsonResponse {
    let response = request.send().await.unwrap();
    JsonResponse { status: response.status(), body: response.json().await.unwrap() }
}

/// Polls `condition` until it is true. Panics after [`TEST_TIMEOUT`].
pub async fn wait_until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, poll).await.expect("the condition did not become true");
}
