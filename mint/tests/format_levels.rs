//! A peer is told which resource failed only if the cluster's format level lets it decode that.

use std::sync::Arc;

use counterfoil_log::{
    Replica, ReplicaOptions,
    disk::Dir,
    metadata::{BASE_FORMAT_LEVEL, CURRENT_FORMAT_LEVEL},
};
use counterfoil_mint::{
    ShardService, ShardServiceConfig,
    error::{KeyError, ResourceFailure},
    peer::wire::{KeyRequest, PeerEnvelope, PeerRequest, WireError, encode_postcard},
};
use counterfoil_shard::ShardErrorKind;
use counterfoil_verify::shard::Custody;
use tokio::sync::mpsc;

/// Asks the only member of a cluster, which runs at `format_level` and has no PKCS#11 module, for a key in a token.
async fn request_token_key(format_level: u32) -> WireError {
    let directory = tempfile::tempdir().unwrap();
    let options = ReplicaOptions { format_level, ..ReplicaOptions::new(counterfoil_api::now) };
    let replica = Arc::new(Replica::open(Dir::local(directory.path()), options).unwrap());
    replica.start(None).unwrap();
    let service = ShardService::new(replica.clone(), ShardServiceConfig::default(), || {}).unwrap();
    let (sender, mut messages) = mpsc::unbounded_channel();
    service.add_link(1, replica.public_key().public_bytes().into(), move |message| sender.send(message).is_ok());

    let request = KeyRequest::CreateKey { shard: "main".into(), custody: Custody::Pkcs11("label".into()) };
    service.handle_peer_message(1, &encode_postcard(&PeerEnvelope::Request(7, PeerRequest::Key(request))));
    match postcard::from_bytes(&messages.recv().await.unwrap()).unwrap() {
        PeerEnvelope::Response(7, Err(error)) => error,
        _ => panic!("the response is not an error for request 7"),
    }
}

#[tokio::test]
async fn a_key_store_failure_is_sent_as_overloaded_until_every_member_is_upgraded() {
    let detail = KeyError::Pkcs11NotConfigured.to_string();
    let expected = WireError::Rejected { kind: ShardErrorKind::Overloaded, detail };
    assert_eq!(request_token_key(BASE_FORMAT_LEVEL).await, expected);
}

#[tokio::test]
async fn a_key_store_failure_is_sent_as_such_once_every_member_is_upgraded() {
    let detail = KeyError::Pkcs11NotConfigured.to_string();
    let expected = WireError::ResourceFailed { failure: ResourceFailure::KeyStore, detail };
    assert_eq!(request_token_key(CURRENT_FORMAT_LEVEL).await, expected);
}
