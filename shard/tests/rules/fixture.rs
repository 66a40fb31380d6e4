//! Keys, records and ledgers that the tests share.

use counterfoil_shard::{
    DirectiveError, SYSTEM_WRITER, ShardError,
    entry::{Entry, Event},
    ledger::Ledger,
    signatures::verify_batch,
    signer::{ApplyError, SignPayload, SignRequest, SigningOutcome, Trace},
};
use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    leaf::{LeafHeader, Time},
    record::{Change, OwnerCommand, Record},
    roster::{EpochFeed, Roster},
    shard::{Custody, DirectiveAction, Epoch, EpochMember, EpochNumber, Fence, FencingToken, Mode, Thresholds},
};

pub const START_TIME: Time = Time(1_800_000_000_000);
pub const SECONDS_PER_DAY: u64 = 86_400;
pub const OWNERS: [&str; 2] = ["ada", "bo"];
/// The purposes that [`PURPOSE_LINES`] defines, one of each kind.
pub const PURPOSES: [&str; 4] = ["capability", "digest", "mac", "log"];
pub const PURPOSE_LINES: &str = r#"purpose.capability.kind = "capability"
purpose.digest.kind = "digest"
purpose.mac.kind = "mac"
purpose.log = { kind = "checkpoint", origin = "example.com/log" }
"#;
/// The register line that makes a requester active at its first request.
pub const NO_PROBATION: &str = "probation.days = 0\n";
/// The formatted trace of a new request that is signed without a hold.
pub const RELEASED: &str = "received admitted checked released";

/// Derives a deterministic key from its name.
pub fn derive_key(name: &str) -> SigningKey {
    SigningKey::from_seed(name, &Hash::digest(name).0).unwrap()
}

pub fn derive_public_key(name: &str) -> VerifierKey {
    derive_key(name).verifier().clone()
}

pub fn sign_record(time: Time, change: Change, signers: &[&str]) -> Record {
    signers.iter().fold(Record::new(time, change), |record, signer| record.signed_with(&derive_key(signer)))
}

pub fn build_owners_record() -> Record {
    let owners = OWNERS.map(derive_public_key).into();
    let change = Change::Owners { previous: vec![], owners, recovery: None, retained_commands: vec![] };
    sign_record(START_TIME, change, &OWNERS)
}

/// Builds an epoch of the shard `main`, whose members are `a`, `b` and `c`.
pub fn build_epoch(number: u64, token: u64, previous: Option<Hash>) -> Epoch {
    let build_member = |name: &str| EpochMember {
        name: name.into(),
        witness: derive_key(name).cosignature_verifier(),
        can_mint: name == "a",
        boot_id: None,
    };
    Epoch {
        shard: "main".into(),
        epoch: EpochNumber(number),
        token: FencingToken(token),
        previous,
        overrules: vec![],
        forced: false,
        reason: "A test needs it.".into(),
        key: derive_public_key("shard"),
        custody: Custody::File,
        fence: Fence::Embedded,
        group: ["a", "b", "c"].map(build_member).into(),
        thresholds: Thresholds { m_code: 1, n_code: 1, m_pol: 2, n_pol: 2 },
        directive_signers: OWNERS.map(derive_public_key).into(),
        cut: vec![],
        state: None,
        evidence: vec![],
        unchecked: vec![],
    }
}

pub fn sign_epoch_record(epoch: Epoch, signers: &[&str]) -> Record {
    let command = OwnerCommand::Epoch(epoch.into());
    sign_record(START_TIME, Change::Command { owner_record: build_owners_record().id(), command }, signers)
}

pub fn build_capability_payload(holder: &str, ttl_seconds: u64) -> SignPayload {
    SignPayload::Capability { request: Hash::digest("a request"), holder: derive_public_key(holder), ttl_seconds }
}

pub fn build_digest_payload() -> SignPayload {
    SignPayload::Digest(Hash::digest("a release"))
}

pub fn build_mac_payload() -> SignPayload {
    SignPayload::Mac("AA==".into())
}

pub fn build_mode_action(purpose: &str, mode: Mode) -> DirectiveAction {
    DirectiveAction::Mode { purpose: purpose.into(), mode }
}

pub fn build_request_event(request: &SignRequest, signing: Option<SigningOutcome>) -> Event {
    Event::Request { request: request.clone(), is_awaited: false, signing }
}

/// Formats the steps of `trace`, followed by a colon and its guard if it has one.
pub fn format_trace(trace: &Trace) -> String {
    let steps: Vec<_> = trace.steps.iter().map(|state| state.into_str()).collect();
    match trace.guard {
        Some(guard) => format!("{}: {guard}", steps.join(" ")),
        None => steps.join(" "),
    }
}

/// The reason why a member does not accept an entry.
#[derive(Debug)]
pub enum ReplayFailure {
    Rejected(ShardError),
    InvalidSignature,
}

/// A minter's ledger on a virtual clock, and a member's ledger that replays every entry that the minter writes.
pub struct LedgerFixture {
    pub feed: EpochFeed,
    pub ledger: Ledger,
    pub member_ledger: Ledger,
    pub now: Time,
}

impl LedgerFixture {
    /// Opens `epoch`, with `handover_json` as the signer's initial state.
    pub fn open_epoch(epoch: Epoch, handover_json: Option<String>) -> Self {
        let record = sign_epoch_record(Epoch { state: handover_json.as_ref().map(Hash::digest), ..epoch }, &OWNERS);
        let roster = Roster::from_chain(&[build_owners_record(), record.clone()]).unwrap();
        let feed = roster.get_epoch_feed_by_record(&record.id()).unwrap().clone();
        let mut fixture = Self { feed, ledger: Ledger::default(), member_ledger: Ledger::default(), now: START_TIME };
        fixture.write_event(Event::Open { minter: "a".into(), state: handover_json }).unwrap();
        fixture
    }

    /// Opens epoch 6 with token 9, and arms all of [`PURPOSES`] for the requesters `agent` and `other`.
    /// `register_lines` are added to the register.
    pub fn open_armed(register_lines: &str) -> Self {
        let mut fixture = Self::open_epoch(build_epoch(6, 9, Some(Hash::default())), None);
        fixture.set_register(&format!("{PURPOSE_LINES}{register_lines}"), &["agent", "other"], &PURPOSES).unwrap();
        for purpose in PURPOSES {
            fixture.set_mode(purpose, Mode::Armed).unwrap();
        }
        fixture
    }

    pub fn advance_clock_seconds(&mut self, seconds: u64) {
        self.now.0 += seconds * 1000;
    }

    /// The leaf header that a minter gives `entry`.
    pub fn build_header(&self, entry: &Entry) -> LeafHeader<'static> {
        LeafHeader { kind: entry.kind(), time: self.now.max(self.member_ledger.grants.clock()), writer: SYSTEM_WRITER }
    }

    /// Replays `entry` on a copy of the member's ledger, and returns the copy.
    pub fn replay_entry(&self, entry: &Entry) -> Result<Ledger, ReplayFailure> {
        let mut ledger = self.member_ledger.clone();
        let mut messages = Vec::new();
        ledger
            .replay_entry(&self.feed, self.build_header(entry), &entry.to_json(), &mut messages)
            .map_err(ReplayFailure::Rejected)?;
        if verify_batch(&messages) { Ok(ledger) } else { Err(ReplayFailure::InvalidSignature) }
    }

    /// Applies `event` as a batch of one. Asserts that the member reaches the minter's state, which also shows that an
    /// error leaves the minter's ledger unchanged.
    #[track_caller]
    pub fn write_event(&mut self, event: Event) -> Result<Entry, ApplyError> {
        let result = self.ledger.apply_event(&self.feed, self.now, self.ledger.size, event);
        if let Ok(entry) = &result {
            self.member_ledger = self.replay_entry(entry).expect("the member should accept the minter's entry");
        }
        assert_eq!(self.ledger.compute_hash(), self.member_ledger.compute_hash(), "after {result:?}");
        result
    }

    /// Asserts that the rules reject `event`, and returns the error.
    #[track_caller]
    pub fn expect_rejection(&mut self, event: Event) -> ShardError {
        match self.write_event(event) {
            Err(ApplyError::Rejected(error)) => error,
            other => panic!("expected a rejection, got {other:?}"),
        }
    }

    /// Writes the event that `build_event` returns. If the rules require a signature, writes it again with `outcome`.
    #[track_caller]
    pub fn write_with_key_store(
        &mut self,
        outcome: SigningOutcome,
        build_event: impl Fn(Option<SigningOutcome>) -> Event,
    ) -> Trace {
        let result = match self.write_event(build_event(None)) {
            Err(ApplyError::SignatureRequired(_)) => self.write_event(build_event(Some(outcome))),
            result => result,
        };
        result.unwrap().trace.unwrap()
    }

    pub fn build_sign_request(&self, requester: &str, purpose: &str, payload: SignPayload) -> SignRequest {
        SignRequest::new(&derive_key(requester), self.now, ["main", purpose], None, payload)
    }

    /// Writes `request` with a working key store.
    #[track_caller]
    pub fn receive_request(&mut self, request: &SignRequest) -> Trace {
        self.write_with_key_store(SigningOutcome::Signed, |signing| build_request_event(request, signing))
    }

    /// Writes a new request from `agent`, asserts that its formatted trace is `expected`, and returns its id.
    #[track_caller]
    pub fn assert_request_trace(&mut self, purpose: &str, payload: SignPayload, expected: &str) -> Hash {
        let request = self.build_sign_request("agent", purpose, payload);
        assert_eq!(format_trace(&self.receive_request(&request)), expected);
        request.id()
    }

    /// Advances the request `id`, which must be due, with a working key store. Returns its formatted trace.
    #[track_caller]
    pub fn resume_request(&mut self, id: Hash) -> String {
        self.resume_with_outcome(id, SigningOutcome::Signed)
    }

    /// Sends the signature of the released request `id`. Returns its formatted trace.
    #[track_caller]
    pub fn deliver_signature(&mut self, id: Hash) -> String {
        self.resume_with_outcome(id, SigningOutcome::Sent("c2ln".into()))
    }

    #[track_caller]
    fn resume_with_outcome(&mut self, id: Hash, outcome: SigningOutcome) -> String {
        assert!(self.ledger.signer.find_due_requests(self.now).any(|due_id| due_id == id), "request {id} is not due");
        format_trace(&self.write_with_key_store(outcome, |signing| Event::Resume { request: id, signing }))
    }

    pub fn has_due_requests(&self) -> bool {
        self.ledger.signer.find_due_requests(self.now).next().is_some()
    }

    /// Builds a directive for the current directive count, signed by `signers`.
    pub fn build_directive(&self, action: DirectiveAction, signers: &[&str]) -> Record {
        let prior_directive_count = self.ledger.signer.directive_count;
        sign_record(self.now, Change::Directive { shard: "main".into(), prior_directive_count, action }, signers)
    }

    #[track_caller]
    pub fn write_directive(&mut self, directive: &Record) -> Result<(), DirectiveError> {
        match self.write_event(Event::Directive(directive.clone())) {
            Ok(_) => Ok(()),
            Err(ApplyError::Rejected(ShardError::Directive(error))) => Err(error),
            Err(other) => panic!("expected a directive error, got {other:?}"),
        }
    }

    /// Writes a directive that both owners have signed.
    #[track_caller]
    pub fn apply_action(&mut self, action: DirectiveAction) -> Result<(), DirectiveError> {
        self.write_directive(&self.build_directive(action, &OWNERS))
    }

    #[track_caller]
    pub fn set_mode(&mut self, purpose: &str, mode: Mode) -> Result<(), DirectiveError> {
        self.apply_action(build_mode_action(purpose, mode))
    }

    /// Installs a register that has `lines`, and allows each of `requesters` to use all of `purposes`.
    #[track_caller]
    pub fn set_register(&mut self, lines: &str, requesters: &[&str], purposes: &[&str]) -> Result<(), DirectiveError> {
        let mut text = format!("format = \"counterfoil/register/v1\"\n{lines}\n");
        for requester in requesters {
            text += &format_requester_line(requester, purposes);
        }
        self.apply_action(DirectiveAction::Register { text })
    }
}

pub fn format_requester_line(name: &str, purposes: &[&str]) -> String {
    format!("requester.{name} = {{ key = \"{}\", purposes = {purposes:?} }}\n", derive_public_key(name))
}
