//! A cluster with two owners and a shard, and a blocking client for that shard.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use counterfoil_api::ErrorCode;
use counterfoil_client::{Client, Error as ClientError, MintOptions, Redeemed, RetryPolicy};
use counterfoil_verify::{Hash, Policy, SigningKey, shard::Capability};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{
    partition_proxy::PartitionProxy,
    process::{Cluster, CommandOutput, ReplicaProcess},
    wait_for, wait_until,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The exit code that means "try again".
const TRY_AGAIN_EXIT_CODE: i32 = 4;

/// Register settings with no probation, and budgets that no test can exhaust.
pub const UNLIMITED_REGISTER: &str = r#"signer.budget = "1000000000/s"
probation.days = 0
purpose.capability = { kind = "capability", budget = "1000000000/s" }
"#;

/// The runtime on which blocking tests run asynchronous clients.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("start a tokio runtime"));

/// Reads the private key at `path`.
pub fn read_key(path: &Path) -> SigningKey {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
    SigningKey::from_secret_text(&text).expect("the key file holds a private key")
}

/// Repeats `send_request` while it fails with a transient error other than `throttled`. A healthy shard can return such
/// errors on a busy machine.
#[track_caller]
pub fn retry_while_unavailable<T>(mut send_request: impl FnMut() -> Result<T, ClientError>) -> Result<T, ClientError> {
    wait_for("the shard to be available", || match send_request() {
        Err(error) if error.is_transient() && error.code() != Some(&ErrorCode::Throttled) => None,
        result => Some(result),
    })
}

/// A requester's key, and a client of one replica.
#[derive(Clone)]
pub struct BlockingRequester {
    pub client: Client,
    pub key: SigningKey,
}

impl BlockingRequester {
    /// Creates a requester whose client never retries, and verifies every proof under `policy`.
    pub fn new(url: &str, token: &str, key: SigningKey, policy: Policy) -> Self {
        let builder = Client::builder(url).token(token).policy(policy).retry_policy(RetryPolicy::NONE);
        let client = builder.timeout(REQUEST_TIMEOUT).build().expect("build the client");
        Self { client, key }
    }

    /// Sends one mint request.
    pub fn try_mint(&self, options: &MintOptions) -> Result<Capability, ClientError> {
        RUNTIME.block_on(self.client.mint(&self.key, options))
    }

    /// Mints a capability whose request digest is the hash of `request`. Retries while the shard is unavailable.
    #[track_caller]
    pub fn mint(&self, request: &str) -> Capability {
        retry_while_unavailable(|| self.try_mint(&MintOptions::new(Hash::digest(request)))).expect("mint a capability")
    }

    /// Sends one redemption request.
    pub fn try_redeem(&self, capability: &Capability, attempt: &str) -> Result<Redeemed, ClientError> {
        RUNTIME.block_on(self.client.redeem(&self.key, capability, capability.grant().request, attempt))
    }

    /// Repeats `attempt` while the shard is unavailable. Returns `redeemed`, or the error code of the refusal.
    #[track_caller]
    pub fn redeem(&self, capability: &Capability, attempt: &str) -> String {
        match retry_while_unavailable(|| self.try_redeem(capability, attempt)) {
            Ok(_) => "redeemed".into(),
            Err(error) => error.to_code_string(),
        }
    }
}

/// A cluster, the keys of its two owners, and the key of one requester.
pub struct ShardFixture {
    pub cluster: Cluster,
    /// The key of the requester `client`.
    pub request_key_file: PathBuf,
    pub owner_key_files: [PathBuf; 2],
}

impl ShardFixture {
    /// Starts `replica_count` replicas, and creates the shard `main` with all of them as its group.
    pub fn start(replica_count: usize) -> Self {
        Self::from_cluster(Cluster::start(replica_count, &[]), &[])
    }

    /// Creates the shard `main` on `cluster`, passing `create_flags` to `shard create`.
    pub fn from_cluster(cluster: Cluster, create_flags: &[&str]) -> Self {
        let fixture = Self::with_owners_only(cluster);
        fixture.create_shard("main", create_flags);
        fixture
    }

    /// Adds a second owner to `cluster` and generates the requester's key, but creates no shard.
    pub fn with_owners_only(cluster: Cluster) -> Self {
        for key_name in ["client.key", "second.key"] {
            cluster[0].run_cli(["keygen", key_name]).expect_success();
        }
        cluster[0].run_cli(["owner", "add", "second.key.pub", "--no-recovery"]).expect_success();
        cluster.pin_converged_policy();
        let request_key_file = cluster.path("client.key");
        let owner_key_files = [cluster[0].data_directory.join("owner.key"), cluster.path("second.key")];
        Self { cluster, request_key_file, owner_key_files }
    }

    /// Creates the shard `name` on the first replica, registers the requester `client`, arms the purpose `capability`,
    /// and waits until every replica reports the shard as active.
    pub fn create_shard(&self, name: &str, create_flags: &[&str]) {
        self.run_as_owners(0, &[&["shard", "create", name], create_flags].concat()).expect_success();
        let requester_table = self.build_requester_table("client", r#"["capability"]"#, "1000000000/s");
        self.set_register(name, &format!("{UNLIMITED_REGISTER}{requester_table}")).expect_success();
        self.run_as_owners(0, &["signer", "arm", "capability", "--shard", name]).expect_success();
        for replica in &self.cluster.replicas {
            wait_for_state(replica, name, "active");
        }
    }

    /// Returns the TOML table that registers the key in `NAME.key`, and generates that key if it is missing.
    /// `purposes` is a TOML array.
    pub fn build_requester_table(&self, name: &str, purposes: &str, budget: &str) -> String {
        let key_path = self.cluster.path(&format!("{name}.key"));
        if !key_path.exists() {
            self.cluster[0].run_cli([OsStr::new("keygen"), key_path.as_os_str()]).expect_success();
        }
        let key = read_key(&key_path);
        format!("[requester.{name}]\nkey = \"{}\"\npurposes = {purposes}\nbudget = \"{budget}\"\n", key.verifier())
    }

    /// Replaces the register of `shard` with `settings`, which is TOML without the `format` line.
    pub fn set_register(&self, shard: &str, settings: &str) -> CommandOutput {
        let register = format!("format = \"counterfoil/register/v1\"\n{settings}");
        fs::write(self.cluster.path("register.toml"), register).expect("write the register");
        self.run_as_owners(0, &["signer", "register", "register.toml", "--shard", shard])
    }

    /// Runs a command against one replica with both owners' keys.
    pub fn run_as_owners(&self, replica_index: usize, args: &[&str]) -> CommandOutput {
        let [first_key, second_key] = &self.owner_key_files;
        let mut command = self.cluster[replica_index].build_command();
        command.args(args).arg("--key").arg(first_key).arg("--second").arg(second_key);
        CommandOutput::capture(&mut command)
    }

    /// Runs a command against one replica with the requester's key. Repeats it while it reports `no_majority`.
    pub fn run_as_requester(&self, replica_index: usize, args: &[&str]) -> CommandOutput {
        let mut command = self.cluster[replica_index].build_command();
        command.args(args).arg("--key").arg(&self.request_key_file);
        wait_for("the shard to have a majority", || {
            let output = CommandOutput::capture(&mut command);
            let lacks_majority = [&output.stdout, &output.stderr].iter().any(|text| text.contains("no_majority"));
            (!lacks_majority).then_some(output)
        })
    }

    /// Runs `ceremony run` once against one replica.
    pub fn try_run_ceremony(&self, replica_index: usize, reason: &str, flags: &[&str]) -> CommandOutput {
        let [first_key, second_key] = &self.owner_key_files;
        let mut command = self.cluster[replica_index].build_command();
        command.args(["ceremony", "run", "--yes", "--json", "--reason", reason]).args(flags);
        command.arg("--coordinator").arg(first_key).arg("--second").arg(second_key);
        CommandOutput::capture(&mut command)
    }

    /// Repeats `ceremony run` while it is blocked or exits with "try again". Asserts that it then succeeds, and returns
    /// its report.
    #[track_caller]
    pub fn run_ceremony(&self, replica_index: usize, reason: &str, flags: &[&str]) -> Value {
        let output = wait_for("the ceremony to end", || {
            let output = self.try_run_ceremony(replica_index, reason, flags);
            if output.exit_code == TRY_AGAIN_EXIT_CODE || output.stdout.contains("\"blocked\"") {
                print!("{}", output.stdout);
                return None;
            }
            Some(output)
        });
        output.assert_exit_code(0).parse_json()
    }

    /// Reads the cluster's pinned policy.
    pub fn read_policy(&self) -> Policy {
        fs::read_to_string(&self.cluster.policy_file).expect("read the policy").parse().expect("parse the policy")
    }

    /// Returns the requester `client`, connected to one replica.
    pub fn create_requester(&self, replica_index: usize) -> BlockingRequester {
        self.create_named_requester("client", replica_index)
    }

    /// Returns the requester whose key is in `NAME.key`, connected to one replica.
    pub fn create_named_requester(&self, name: &str, replica_index: usize) -> BlockingRequester {
        let key = read_key(&self.cluster.path(&format!("{name}.key")));
        BlockingRequester::new(&self.cluster[replica_index].url, &self.cluster[0].token, key, self.read_policy())
    }

    /// Returns the index of the minter of `main`, according to the running replica at `observer_index`.
    #[track_caller]
    pub fn find_minter_index(&self, observer_index: usize) -> usize {
        let status = wait_for_state(&self.cluster[observer_index], "main", "active");
        let minter_name = status["minter"].as_str().expect("an active shard has a minter");
        let number: usize = minter_name.trim_start_matches("replica-").parse().expect("the minter is named replica-N");
        number - 1
    }

    /// Isolates the first replica, which must be the minter, with a redemption in its feed that no other member has
    /// cosigned. Returns the capability and the id of that redemption.
    pub fn create_uncommitted_redemption(&self, proxy: &PartitionProxy) -> (Capability, String) {
        let requester = self.create_requester(0);
        // The minter writes the redemption only if it has not yet detected the partition, so this may take several tries.
        wait_for("an uncommitted redemption", || {
            proxy.clear_partition();
            let capability = requester.mint("stranded");
            proxy.isolate_processes([self.cluster[0].pid()]);
            let error = requester.try_redeem(&capability, "cut-off").expect_err("an isolated minter refuses");
            assert_eq!(error.code(), Some(&ErrorCode::NoMajority), "{error}");
            let nonce = &capability.grant().nonce;
            let page = self.cluster[0]
                .get_json(&format!("/v1/receipts?kind=redemption&where=event.redeem.grant.nonce={nonce}"));
            let entry_id = page["receipts"][0]["id"].as_str()?.to_owned();
            Some((capability, entry_id))
        })
    }

    /// Waits until every replica votes in `main`. A restarted replica must vote before another may be restarted.
    #[track_caller]
    pub fn wait_until_all_voting(&self) {
        for replica in &self.cluster.replicas {
            wait_until(&format!("{} to vote", replica.url), || get_shard_status(replica, "main")["votes"] == true);
        }
    }
}

/// Returns the entry for `shard` in the status of `replica`, or null if there is none.
pub fn get_shard_status(replica: &ReplicaProcess, shard: &str) -> Value {
    let status = replica.get_status();
    let mut entries = status["shards"].as_array().into_iter().flatten();
    entries.find(|entry| entry["shard"] == shard).cloned().unwrap_or_default()
}

/// Waits until `replica` reports `shard` in `state`, and returns the shard's status.
#[track_caller]
pub fn wait_for_state(replica: &ReplicaProcess, shard: &str, state: &str) -> Value {
    wait_for(&format!("{shard} to be {state} at {}", replica.url), || {
        let status = get_shard_status(replica, shard);
        (status["state"] == state).then_some(status)
    })
}
