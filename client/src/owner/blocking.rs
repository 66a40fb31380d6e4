//! Owner operations for synchronous code. Each runs the async item of the same name to completion.

use std::ops::Deref;

use counterfoil_api::{Case, QuarantinedBatch};
use counterfoil_verify::{Hash, SigningKey, record::Record, shard::DirectiveAction};

use super::{
    CeremonyOutcome, CeremonyParticipants, CeremonyRecord, CeremonyRequest, ErasureEvent, ErasureOutcome,
    ErasurePreview, ErasureRequest, ErasureSelection, InviteOptions, OwnerKey, PreparedInvite, ProposalOutcome, Result,
    ShardConfig,
};
use crate::blocking::Client;

/// The blocking form of [`super::OwnerSession`], to which it dereferences for the methods that send no request.
pub struct OwnerSession {
    inner: super::OwnerSession,
    /// Provides the runtime.
    client: Client,
}

impl OwnerSession {
    /// See [`super::OwnerSession::open`].
    pub fn open(client: &Client) -> Result<Self> {
        let inner = client.block_on(super::OwnerSession::open(client.as_async()))?;
        Ok(Self { inner, client: client.pin_replica() })
    }

    /// A client of the session's replica.
    pub fn client(&self) -> &Client {
        &self.client
    }
}

impl Deref for OwnerSession {
    type Target = super::OwnerSession;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

/// Defines the blocking form of each async method, given its parameters and the type of its successful result.
macro_rules! define_blocking_methods {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $output:ty;)*) => {
        impl OwnerSession {$(
            #[doc = concat!("See [`super::OwnerSession::", stringify!($name), "`].")]
            pub fn $name(&self, $($parameter: $type),*) -> Result<$output> {
                self.client.block_on(self.inner.$name($($parameter),*))
            }
        )*}
    };
}

/// Defines the blocking form of each async function, given its parameters after the client.
macro_rules! define_blocking_functions {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`super::", stringify!($name), "`].")]
        pub fn $name(client: &Client, $($parameter: $type),*) -> Result<$output> {
            client.block_on(super::$name(client.as_async(), $($parameter),*))
        }
    )*};
}

define_blocking_methods! {
    fn propose(record: &Record, keys: &[OwnerKey]) -> ProposalOutcome;

    fn build_invite(options: &InviteOptions) -> PreparedInvite;
    fn build_retirement(name_or_key: &str) -> Record;
    fn build_rotation(rotate_witness_key: bool) -> Record;
    fn build_shard(shard: &str, config: &ShardConfig) -> Record;
    fn build_directive(shard: &str, action: DirectiveAction) -> Record;

    fn propose_ceremony(
        request: &CeremonyRequest,
        coordinator: &SigningKey,
        participants: &mut impl CeremonyParticipants
    ) -> CeremonyRecord;
    fn run_ceremony(
        request: &CeremonyRequest,
        coordinator: &SigningKey,
        witness: &SigningKey,
        participants: &mut impl CeremonyParticipants
    ) -> CeremonyOutcome;

    fn select_erasure(request: ErasureRequest) -> ErasureSelection;
    fn preview_erasure(selection: &ErasureSelection) -> ErasurePreview;
    fn erase_selection(selection: &ErasureSelection, keys: &[OwnerKey], report_progress: impl FnMut(ErasureEvent<'_>))
        -> ErasureOutcome;
}

define_blocking_functions! {
    fn commit_record(record: &Record) -> ();
    fn commit_ceremony(ceremony: &CeremonyRecord, participants: &mut impl CeremonyParticipants) -> CeremonyOutcome;
    fn open_quarantine_case(shard: &str, batches: &[QuarantinedBatch]) -> Case;
    fn check_shard_active(shard: &str) -> ();
}

/// See [`super::check_convergence`].
pub fn check_convergence(replicas: &[Client]) -> Result<Hash> {
    let Some(first) = replicas.first() else { return Err(super::OwnerError::NotConverged { replica_count: 0 }) };
    let async_clients: Vec<_> = replicas.iter().map(|replica| replica.as_async().clone()).collect();
    first.block_on(super::check_convergence(&async_clients))
}
