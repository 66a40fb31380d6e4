//! Format levels in `/v1/status`.

use counterfoil_log::{
    ReplicaOptions,
    metadata::{BASE_FORMAT_LEVEL, CURRENT_FORMAT_LEVEL},
};
use serde_json::Value;

use crate::support::TestReplica;

fn count_notes_naming_replica(status: &Value) -> usize {
    let name = status["replica"]["name"].as_str().unwrap();
    status["notes"].as_array().unwrap().iter().filter(|note| note.as_str().unwrap().contains(name)).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn status_names_a_replica_until_it_is_upgraded() {
    let mut options = ReplicaOptions::new(counterfoil_api::now);
    options.format_level = BASE_FORMAT_LEVEL;
    let replica = TestReplica::start_with_options(options).await;
    let status = replica.get_json("/v1/status").await;
    assert_eq!(status["format_level"], BASE_FORMAT_LEVEL);
    assert_eq!(status["replica"]["format_level"], BASE_FORMAT_LEVEL);
    assert_eq!(count_notes_naming_replica(&status), 1);

    let replica = replica.restart().await;
    let status = replica.get_json("/v1/status").await;
    assert_eq!(status["format_level"], CURRENT_FORMAT_LEVEL);
    assert_eq!(status["replica"]["format_level"], CURRENT_FORMAT_LEVEL);
    assert_eq!(count_notes_naming_replica(&status), 0);
    replica.stop().await;
}
