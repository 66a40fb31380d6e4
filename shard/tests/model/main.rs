//! An exhaustive check of the minting and ceremony protocols with stateright. It checks the complete protocol, and then
//! shows that each safeguard is necessary by disabling it.

mod config;
mod protocol;

use std::collections::BTreeSet;

use config::{ModelConfig, Safeguard};
use protocol::{Action, GroupState};
use stateright::{Checker, HasDiscoveries, Model, Property};

const AT_MOST_ONCE: &str = "a capability is redeemed at most once";
const CUT_KEEPS_COMMITTED: &str = "an activated record's cut contains every committed entry";
const SINGLE_ACTIVATION: &str = "at most one record is activated";
const MONOTONIC_TOKENS: &str = "the fencing tokens of committed entries never decrease";
const NO_FORK: &str = "a feed that is fenced by etcd never forks";
const NO_DEADLOCK: &str = "another ceremony can always complete";
const REDEMPTION_REACHABLE: &str = "a redemption can be committed";

/// A process and its clone that catch up together can increment each other's incarnations forever.
const MAX_INCARNATION: u64 = 3;

struct ProtocolModel {
    config: ModelConfig,
}

impl Model for ProtocolModel {
    type State = GroupState;
    type Action = Action;

    fn init_states(&self) -> Vec<GroupState> {
        vec![GroupState::new(&self.config)]
    }

    fn actions(&self, state: &GroupState, actions: &mut Vec<Action>) {
        state.list_actions(&self.config, actions);
    }

    fn next_state(&self, state: &GroupState, action: Action) -> Option<GroupState> {
        let mut next_state = state.clone();
        next_state.apply_action(&self.config, action)?;
        (next_state != *state).then_some(next_state)
    }

    fn within_boundary(&self, state: &GroupState) -> bool {
        state.processes.iter().all(|process| process.voter.incarnation.number <= MAX_INCARNATION)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(AT_MOST_ONCE, |_, state: &GroupState| {
                let entries = state.committed_heads.iter().flat_map(|head| head.iter().enumerate());
                let redemptions: BTreeSet<_> = entries.filter(|(_, entry)| entry.is_redemption).collect();
                redemptions.len() <= 1
            }),
            Property::always(CUT_KEEPS_COMMITTED, |_, state: &GroupState| {
                state.activated_records.iter().all(|record| {
                    let is_in_cut = |head: &Vec<_>| record.cut.iter().any(|cut_head| cut_head.starts_with(head));
                    state.committed_heads.iter().all(is_in_cut)
                })
            }),
            Property::always(SINGLE_ACTIVATION, |_, state: &GroupState| state.activated_records.len() <= 1),
            Property::always(MONOTONIC_TOKENS, |_, state: &GroupState| {
                state.committed_heads.iter().all(|head| head.is_sorted_by_key(|entry| entry.token))
            }),
            Property::always(NO_FORK, |model: &Self, state: &GroupState| {
                let is_fenced = model.config.uses_etcd && !model.config.can_restore_etcd;
                !is_fenced || state.iter_written_heads().all(|head| state.etcd_head.starts_with(head))
            }),
            Property::always(NO_DEADLOCK, |model: &Self, state: &GroupState| {
                state.can_complete_ceremony(&model.config)
            }),
            Property::sometimes(REDEMPTION_REACHABLE, |model: &Self, state: &GroupState| {
                model.config.max_terms == 0 || state.committed_heads.iter().flatten().any(|entry| entry.is_redemption)
            }),
        ]
    }
}

fn assert_all_properties(config: ModelConfig) {
    let checker =
        ProtocolModel { config }.checker().threads(2).finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{config:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

const IDLE: ModelConfig = ModelConfig {
    uses_etcd: false,
    can_restore_etcd: false,
    max_terms: 0,
    ceremony_count: 0,
    max_crashes: 0,
    can_restore_disk: false,
    can_clone_disk: false,
    has_byzantine_minter: false,
    disabled_safeguard: None,
};
const DISK_FAULTS: ModelConfig = ModelConfig { can_restore_disk: true, can_clone_disk: true, ..IDLE };
const MINTING: ModelConfig = ModelConfig { max_terms: 3, max_crashes: 1, ..DISK_FAULTS };
const MINTING_WITH_ETCD: ModelConfig = ModelConfig { uses_etcd: true, max_crashes: 0, ..MINTING };
const ETCD_RESTORED: ModelConfig =
    ModelConfig { uses_etcd: true, can_restore_etcd: true, max_terms: 2, max_crashes: 1, ..IDLE };
const BYZANTINE_MINTER: ModelConfig = ModelConfig { max_terms: 2, max_crashes: 1, has_byzantine_minter: true, ..IDLE };
const TWO_CEREMONIES: ModelConfig = ModelConfig { ceremony_count: 2, ..DISK_FAULTS };
const MINTING_AND_CEREMONY: ModelConfig = ModelConfig { max_terms: 2, ceremony_count: 1, ..DISK_FAULTS };
const MINTING_AND_TWO_CEREMONIES: ModelConfig = ModelConfig { max_terms: 1, ceremony_count: 2, ..IDLE };
const CRASH_AND_CEREMONY: ModelConfig = ModelConfig { max_terms: 2, ceremony_count: 1, max_crashes: 1, ..IDLE };

#[test]
fn minting_is_safe_through_crashes_restores_clones_and_takeovers() {
    for config in [MINTING, MINTING_WITH_ETCD, ETCD_RESTORED, BYZANTINE_MINTER] {
        assert_all_properties(config);
    }
}

#[test]
fn ceremonies_keep_committed_entries_and_activate_one_record() {
    let with_etcd = ModelConfig { uses_etcd: true, can_clone_disk: false, ..MINTING_AND_CEREMONY };
    for config in [TWO_CEREMONIES, MINTING_AND_CEREMONY, MINTING_AND_TWO_CEREMONIES, CRASH_AND_CEREMONY, with_etcd] {
        assert_all_properties(config);
    }
}

#[test]
fn disabling_any_safeguard_violates_a_property() {
    let restored_disk = ModelConfig { can_clone_disk: false, ..MINTING };
    let cloned_disk = ModelConfig { can_restore_disk: false, max_crashes: 0, ..MINTING };
    let two_crashes = ModelConfig { max_crashes: 2, ..IDLE };
    let ceremonies_without_faults = ModelConfig { ceremony_count: 2, ..IDLE };
    for (safeguard, config, property) in [
        (Safeguard::CatchUpAfterStart, restored_disk, AT_MOST_ONCE),
        (Safeguard::RecordIncarnations, cloned_disk, AT_MOST_ONCE),
        (Safeguard::IgnoreSupersededVotes, TWO_CEREMONIES, SINGLE_ACTIVATION),
        (Safeguard::RespondWhileCatchingUp, two_crashes, NO_DEADLOCK),
        (Safeguard::CosignOnlyExtensions, ETCD_RESTORED, AT_MOST_ONCE),
        (Safeguard::ReplayRedemptions, BYZANTINE_MINTER, AT_MOST_ONCE),
        (Safeguard::ReplayTokens, BYZANTINE_MINTER, MONOTONIC_TOKENS),
        (Safeguard::EtcdFence, MINTING_WITH_ETCD, NO_FORK),
        (Safeguard::FreezeStopsCosigning, MINTING_AND_CEREMONY, CUT_KEEPS_COMMITTED),
        (Safeguard::CutHasEveryHead, MINTING_AND_CEREMONY, CUT_KEEPS_COMMITTED),
        (Safeguard::AdoptEndorsedRecord, ceremonies_without_faults, SINGLE_ACTIVATION),
        (Safeguard::RejectLowerBallots, ceremonies_without_faults, SINGLE_ACTIVATION),
        (Safeguard::EndorseAnotherRecord, TWO_CEREMONIES, NO_DEADLOCK),
    ] {
        let model = ProtocolModel { config: ModelConfig { disabled_safeguard: Some(safeguard), ..config } };
        let checker = model.checker().finish_when(HasDiscoveries::AllOf([property].into())).spawn_bfs().join();
        let Some(counterexample) = checker.discovery(property) else {
            panic!("property {property:?} still holds without {safeguard:?}");
        };
        println!("without {safeguard:?}, {:?} violates {property:?}", counterexample.into_actions());
    }
}
