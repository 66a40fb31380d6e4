//! `signer setup`: from a fresh replica to a first capability. A step that is already complete is skipped.

use std::path::{Path, PathBuf};

use counterfoil_api::{SignerMessage, TraceResponse};
use counterfoil_client::{ErrorKind, MintOptions, blocking::Client, owner::ShardConfig};
use counterfoil_log::{POLICY_FILE, disk::Dir};
use counterfoil_shard::{
    DEFAULT_PURPOSE,
    signer::{
        REGISTER_TEMPLATE, Register,
        transitions::{PurposeState, RequestState},
    },
};
use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    shard::{DirectiveAction, Mode},
};
use serde_json::json;

use crate::{
    args::{ShardArg, ShardConfigArgs},
    error::{CliError, CliResult, ExitKind},
    files, keys, output,
    proposal::{ProposalArgs, Proposer},
    provision, requester,
    settings::{REQUEST_KEY_FILE, SECOND_OWNER_KEY_FILE, Settings},
    wait::retry_until_ready,
};

const RECOVERY_KEY_FILE: &str = "recovery.key";
const DEFAULT_REQUEST: &str = r#"{"action": "try"}"#;
const REQUESTER_BUDGET: &str = "100/s";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shard: ShardArg,
    /// The JSON request that the first capability allows [default: {"action": "try"}]
    #[arg(long, value_name = "FILE")]
    request: Option<PathBuf>,
    /// A second owner's private key [default: a new one, in the data directory]
    #[arg(long, value_name = "FILE")]
    second: Option<PathBuf>,
    #[command(flatten)]
    config: ShardConfigArgs,
}

pub fn run(settings: &Settings, args: Args) -> CliResult {
    let data_directory = settings.resolve_data_directory()?;
    let request_digest = match &args.request {
        Some(path) => requester::read_request_digest(path)?,
        None => requester::compute_request_digest(DEFAULT_REQUEST.as_bytes())?,
    };
    let settings = &settings.select_local_replica()?.ok_or_else(|| {
        CliError::usage("setup stores its keys in the replica's data directory; run it on that machine, with --dir")
    })?;
    let second_key_path = args.second.clone().unwrap_or_else(|| data_directory.join(SECOND_OWNER_KEY_FILE));
    let setup = Setup {
        settings,
        client: settings.create_client()?,
        shard: &args.shard.shard,
        proposal_args: ProposalArgs::from_second_key(args.second),
        data_directory: &data_directory,
    };

    setup.ensure_second_owner(&second_key_path)?;
    setup.ensure_shard(&args.config.into())?;
    let request_key = keys::load_or_create_key(&data_directory.join(REQUEST_KEY_FILE), "requester")?;
    setup.ensure_registered_and_armed(request_key.verifier())?;
    let TraceResponse { id, capability, .. } = setup.mint_first_capability(&request_key, request_digest)?;

    if settings.json {
        return output::print_json(&json!({"ok": true, "shard": setup.shard, "trace": id, "capability": capability}));
    }
    let request = args.request.map_or(DEFAULT_REQUEST.into(), |path| path.display().to_string());
    output::print_note(format_args!(
        "Here is a capability for {request}. `counterfoil mint --request FILE` gives more."
    ));
    output::write_bytes(capability.unwrap_or_default())
}

/// The state that the steps share. Each step prints its own numbered line, so the records are committed quietly.
struct Setup<'a> {
    settings: &'a Settings,
    client: Client,
    shard: &'a str,
    proposal_args: ProposalArgs,
    data_directory: &'a Path,
}

impl Setup<'_> {
    /// Step 1.
    fn ensure_second_owner(&self, key_path: &Path) -> CliResult {
        let settings = self.settings;
        if self.client.get_roster()?.policy().owners().len() >= 2 {
            settings.print_progress("1. There are two owners already.");
            return Ok(());
        }
        let recovery_key_path = self.data_directory.join(RECOVERY_KEY_FILE);
        let old_policy = self.client.get_replica_policy()?.policy.to_string();
        provision::add_second_owner(&settings.to_quiet(), key_path, Some(&recovery_key_path))?;
        // A policy file that the user has edited is not replaced.
        if files::read_text(&self.data_directory.join(POLICY_FILE)).is_ok_and(|text| text == old_policy) {
            let new_policy = self.client.get_replica_policy()?.policy.to_string();
            Dir::local(self.data_directory).replace(POLICY_FILE, new_policy.as_bytes())?;
        }
        let recovery_key_path = recovery_key_path.display();
        settings
            .print_progress(format_args!("1. Added a second owner, since a shard takes two: {}", key_path.display()));
        settings.print_progress(format_args!("   and a key that can stand in for a lost one: {recovery_key_path}"));
        settings.print_progress("   Before real use, give the first to another person and keep the other offline.");
        Ok(())
    }

    /// Step 2.
    fn ensure_shard(&self, config: &ShardConfig) -> CliResult {
        match self.client.get_shard(self.shard) {
            Ok(_) => provision::wait_until_active(&self.client, self.shard)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                provision::create_shard(&self.settings.to_quiet(), &self.proposal_args, self.shard, config)?;
            }
            Err(error) => return Err(error.into()),
        }
        self.settings.print_progress(format_args!("2. The shard {:?} is active.", self.shard));
        Ok(())
    }

    /// Steps 3 and 4.
    fn ensure_registered_and_armed(&self, requester_key: &VerifierKey) -> CliResult {
        let signer = self.client.get_signer_status(self.shard)?;
        let name = requester_key.name();
        let text = if signer.register.is_empty() { REGISTER_TEMPLATE } else { &signer.register };
        let register: Register = text.parse().map_err(|error| CliError::from_source(ExitKind::Usage, error))?;
        if !register.requesters.contains_key(name) {
            let table = provision::format_requester_table(requester_key, &[DEFAULT_PURPOSE], REQUESTER_BUDGET);
            self.commit_directive(DirectiveAction::Register { text: format!("{text}{table}") })?;
        }
        self.settings.print_progress(format_args!(
            "3. The register names the requester {name:?}; `counterfoil signer register` prints it."
        ));

        let purpose = signer.purposes.iter().find(|purpose| purpose.name == DEFAULT_PURPOSE);
        if purpose.is_none_or(|purpose| purpose.mode != PurposeState::Armed) {
            self.commit_directive(DirectiveAction::Mode { purpose: DEFAULT_PURPOSE.into(), mode: Mode::Armed })?;
        }
        self.settings.print_progress(format_args!("4. The purpose {DEFAULT_PURPOSE:?} is armed."));
        Ok(())
    }

    /// Step 5. Returns the trace, which contains the capability.
    fn mint_first_capability(&self, request_key: &SigningKey, request_digest: Hash) -> CliResult<TraceResponse> {
        let client = requester::create_shard_client(self.settings)?;
        let options = MintOptions { shard: self.shard.into(), ..MintOptions::new(request_digest) };
        let message = SignerMessage::Request(options.sign_request(request_key));
        let TraceResponse { id, state, .. } =
            client.send_signer_message(&message).map_err(CliError::from_shard_request)?;
        if state == RequestState::Held {
            self.commit_directive(DirectiveAction::Release { request: id })?;
            self.settings.print_progress(format_args!(
                "5. A new requester's first request is held. Released it: `counterfoil trace {id}`"
            ));
        }
        let trace = retry_until_ready(|| {
            let trace = client.get_trace(&id).map_err(CliError::from_shard_request)?;
            if trace.state == RequestState::Held {
                return Err(CliError::new(ExitKind::TryAgain, format!("the request {id} is still held")));
            }
            Ok(trace)
        })?;
        requester::require_result(&trace)?;
        client.acknowledge_result(request_key, &trace).map_err(CliError::from_shard_request)?;
        Ok(trace)
    }

    /// Commits a directive in a new session, whose roster includes the earlier steps.
    fn commit_directive(&self, action: DirectiveAction) -> CliResult {
        Proposer::open(&self.settings.to_quiet(), &self.proposal_args)?.commit_directive(self.shard, action)?;
        Ok(())
    }
}
