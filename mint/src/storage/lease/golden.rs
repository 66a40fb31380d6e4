//! The transactions that a minter sends to etcd, with their keys and values, as release 0.1.0 sends them.

use std::sync::Arc;

use bytes::Bytes;
use counterfoil_verify::shard::FencingToken;
use prost::Message;
use tokio::{net::TcpListener, sync::mpsc};

use super::LeaderLease;
use crate::{
    golden::{assert_lines, create_chunk, create_hash, escape_bytes},
    storage::etcd::{EtcdClient, EtcdConfig, proto::LeaseResponse},
};

/// A gRPC frame starts with a compression flag and a 32-bit length.
const FRAME_HEADER_BYTES: usize = 5;
/// A `TxnResponse` with `succeeded` set, and no results.
const TRANSACTION_SUCCEEDED: [u8; 2] = [0x10, 1];

/// Mocks etcd for one connection: grants every lease, and sends each transaction to `transactions`.
async fn serve_mock(listener: TcpListener, transactions: mpsc::UnboundedSender<String>) {
    let (socket, _) = listener.accept().await.unwrap();
    let mut connection = h2::server::handshake(socket).await.unwrap();
    while let Some(Ok((request, responder))) = connection.accept().await {
        tokio::spawn(handle_request(request, responder, transactions.clone()));
    }
}

async fn handle_request(
    mut request: http::Request<h2::RecvStream>,
    mut responder: h2::server::SendResponse<Bytes>,
    transactions: mpsc::UnboundedSender<String>,
) {
    let mut body = Vec::new();
    while let Some(data) = request.body_mut().data().await {
        body.extend(data.unwrap());
    }
    let message = if request.uri().path() == "/etcdserverpb.KV/Txn" {
        transactions.send(escape_bytes(&body[FRAME_HEADER_BYTES..])).unwrap();
        TRANSACTION_SUCCEEDED.to_vec()
    } else {
        LeaseResponse { id: 0xabc, ttl_seconds: 2 }.encode_to_vec()
    };
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let trailers = [(http::HeaderName::from_static("grpc-status"), http::HeaderValue::from(0))];
    let mut stream = responder.send_response(http::Response::new(()), false).unwrap();
    stream.send_data(frame.into(), false).unwrap();
    stream.send_trailers(trailers.into_iter().collect()).unwrap();
}

#[tokio::test]
async fn etcd_transactions_keep_their_keys_and_values() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config =
        EtcdConfig { endpoints: vec![format!("http://{}", listener.local_addr().unwrap())], ..EtcdConfig::default() };
    let (sender, mut transactions) = mpsc::unbounded_channel();
    tokio::spawn(serve_mock(listener, sender));

    let etcd = Arc::new(EtcdClient::new(&config).unwrap());
    let mut lease = LeaderLease::try_acquire(&etcd, create_hash(1), "replica-a").await.unwrap().unwrap();
    assert_eq!(lease.read_fence().await.unwrap(), None);
    for token in [7, 8] {
        lease.commit_batch(FencingToken(token), &create_chunk()).await.unwrap();
    }

    let lines: Vec<_> = std::iter::from_fn(|| transactions.try_recv().ok()).collect();
    assert_lines("etcd-transactions.txt", &lines);
}
