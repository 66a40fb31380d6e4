//! Scripted HTTP servers: a webhook receiver, and a proxy that alters a replica's responses.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, Uri},
};
use counterfoil_tests::process::ReplicaProcess;
use serde_json::Value;
use tokio::{net::TcpListener, runtime::Runtime, task::spawn_blocking};

/// An HTTP server on loopback, which stops on drop.
pub struct MockServer {
    pub url: String,
    _runtime: Runtime,
}

impl MockServer {
    /// `handler` maps a request's path, with its query, and its body to the response's status and body.
    pub fn start(handler: impl Fn(&str, &str) -> (u16, Vec<u8>) + Send + Sync + 'static) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let handler = Arc::new(handler);
        let router = Router::new().fallback(async move |uri: Uri, request_body: String| {
            let (status, body) = spawn_blocking(move || handler(&uri.to_string(), &request_body)).await.unwrap();
            (StatusCode::from_u16(status).unwrap(), body)
        });
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { url, _runtime: runtime }
    }

    /// Forwards each request to `replica` as a `GET`. `transform` maps the path and the response body to a new body.
    pub fn start_proxy(
        replica: &ReplicaProcess,
        transform: impl Fn(&str, Vec<u8>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        let replica_url = replica.url.clone();
        let token = replica.token.clone();
        Self::start(move |path, _| {
            let client = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
            let response = client.get(format!("{replica_url}{path}")).bearer_auth(&token).send().unwrap();
            let status = response.status().as_u16();
            (status, transform(path, response.bytes().unwrap().into()))
        })
    }

    /// Starts a proxy that applies `edit` to the checkpoints in each response from `/v1/feeds`.
    pub fn start_checkpoint_proxy(
        replica: &ReplicaProcess,
        edit: impl Fn(&mut Vec<Value>) + Send + Sync + 'static,
    ) -> Self {
        Self::start_proxy(replica, move |path, body| {
            if path != "/v1/feeds" {
                return body;
            }
            let mut feeds: Value = serde_json::from_slice(&body).unwrap();
            edit(feeds["checkpoints"].as_array_mut().unwrap());
            feeds.to_string().into()
        })
    }
}
