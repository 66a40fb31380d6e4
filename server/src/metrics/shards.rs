//! The metrics of every shard, and of the signers of the shards whose group includes this replica.

use counterfoil_api::{ShardState, ShardStatus, SignerStatus};
use counterfoil_shard::signer::transitions::{PurposeState, RequestState, RequesterState};
use prometheus_client::registry::Registry;
use strum::VariantArray;

use super::families::{Sample, register_counters, register_gauges, to_label};

/// Registers the metrics of `shards`, and of `signers`, which are paired with their shards' names.
pub fn register_shard_metrics(registry: &mut Registry, shards: &[ShardStatus], signers: &[(String, SignerStatus)]) {
    let mut register_shard_gauges = |name, help, sample: fn(&ShardStatus) -> Vec<Sample>| {
        let samples = shards.iter().flat_map(|shard| add_shard_label(&shard.shard, sample(shard)));
        register_gauges(registry, name, help, samples);
    };
    register_shard_gauges("shard_epoch", "The current epoch", |shard| vec![(vec![], shard.epoch.0)]);
    register_shard_gauges("shard_token", "The current fencing token", |shard| vec![(vec![], shard.token.0)]);
    register_shard_gauges("shard_state", "1 for the state that the shard is in", sample_shard_states);
    register_shard_gauges("shard_quarantined_batches", "Superseded batches", |shard| {
        vec![(vec![], shard.quarantined as u64)]
    });

    let sample_signers = |sample: fn(&SignerStatus) -> Vec<Sample>| {
        signers.iter().flat_map(move |(shard_name, signer)| add_shard_label(shard_name, sample(signer)))
    };
    for (name, help, samples) in [
        ("shard_live_capabilities", "Capabilities that have not expired", sample_signers(sample_live_capabilities)),
        ("signer_mode", "1 for the mode that the purpose is in", sample_signers(sample_purpose_modes)),
        ("signer_requesters", "Requesters in each state", sample_signers(sample_requester_states)),
        (
            "signer_open_requests",
            "Requests that are held, or waiting in an inbox",
            sample_signers(sample_pending_requests),
        ),
        (
            "signer_extends_only_alarm",
            "1 once a fork, rollback or gap has been refused",
            sample_signers(sample_purpose_alarms),
        ),
    ] {
        register_gauges(registry, name, help, samples);
    }
    for (name, help, samples) in [
        ("signer_requests", "Traced requests that have ended at this minter", sample_signers(sample_ended_requests)),
        (
            "signer_throttled",
            "Requests that admission has rejected at this minter",
            sample_signers(sample_throttled_requests),
        ),
    ] {
        register_counters(registry, name, help, samples);
    }
}

fn add_shard_label(shard_name: &str, mut samples: Vec<Sample>) -> Vec<Sample> {
    for (labels, _) in &mut samples {
        labels.insert(0, to_label("shard", shard_name));
    }
    samples
}

fn sample_shard_states(shard: &ShardStatus) -> Vec<Sample> {
    ShardState::VARIANTS.iter().map(|state| (vec![to_label("state", state)], (shard.state == *state).into())).collect()
}

fn sample_live_capabilities(signer: &SignerStatus) -> Vec<Sample> {
    vec![(vec![], signer.live as u64)]
}

fn sample_purpose_modes(signer: &SignerStatus) -> Vec<Sample> {
    let mut samples = Vec::new();
    for purpose in &signer.purposes {
        for mode in PurposeState::VARIANTS {
            let labels = vec![to_label("purpose", &purpose.name), to_label("mode", mode)];
            samples.push((labels, (purpose.mode == *mode).into()));
        }
    }
    samples
}

fn sample_requester_states(signer: &SignerStatus) -> Vec<Sample> {
    let sample_state = |state: &RequesterState| {
        let count = signer.requesters.iter().filter(|requester| requester.state == *state).count();
        (vec![to_label("state", state)], count as u64)
    };
    RequesterState::VARIANTS.iter().map(sample_state).collect()
}

fn sample_pending_requests(signer: &SignerStatus) -> Vec<Sample> {
    let sample_state = |state| {
        let count = signer.open.iter().filter(|request| request.state == state).count();
        (vec![to_label("state", state)], count as u64)
    };
    [RequestState::Held, RequestState::Delivered].map(sample_state).into()
}

fn sample_purpose_alarms(signer: &SignerStatus) -> Vec<Sample> {
    let purposes = signer.purposes.iter();
    purposes.map(|purpose| (vec![to_label("purpose", &purpose.name)], purpose.alarm.is_some().into())).collect()
}

fn sample_ended_requests(signer: &SignerStatus) -> Vec<Sample> {
    signer.ended.iter().map(|(final_state, count)| (vec![to_label("end", final_state)], *count)).collect()
}

fn sample_throttled_requests(signer: &SignerStatus) -> Vec<Sample> {
    signer.throttled.iter().map(|(code, count)| (vec![to_label("code", code)], *count)).collect()
}
