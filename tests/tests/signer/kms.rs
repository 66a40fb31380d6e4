//! Keys in AWS KMS, which moto emulates on a loopback address.

use std::{
    net::TcpStream,
    process::{Child, Command, Stdio},
};

use counterfoil_tests::{
    etcd::find_free_address,
    process::{Cluster, ReplicaProcess, Signal, build_cli_command},
    shard::ShardFixture,
    wait_for, wait_until, workspace_root,
};
use counterfoil_verify::{Hash, text::encode_base64};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::support::{arm_purposes, assert_mints_and_redeems, expect_sign_refusal, get_key_id, write_file};

const REGION: &str = "eu-central-1";
const SECRET_ACCESS_KEY: &str = "a-static-secret";
const MAC_INPUT: &str = "order 1042";

/// A moto process, which is killed on drop.
struct MotoServer {
    url: String,
    child: Child,
}

impl MotoServer {
    fn start() -> Self {
        let address = find_free_address();
        let mut command = Command::new(workspace_root().join("target/moto/bin/moto_server"));
        command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").stdout(Stdio::null()).stderr(Stdio::null());
        command.args(["--host", &address.ip().to_string(), "--port", &address.port().to_string()]);
        let child = command.spawn().expect("cannot start moto_server, which scripts/test installs");
        let server = Self { url: format!("http://{address}"), child };
        wait_until("moto to listen", || TcpStream::connect(address).is_ok());
        server
    }

    /// Calls the KMS API. moto reads the region from the credential scope, and does not check the signature.
    fn call_operation(&self, operation: &str, body: &Value) -> Value {
        let client = reqwest::blocking::Client::builder().no_proxy().timeout(None).build().unwrap();
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential=test/20270102/{REGION}/kms/aws4_request, SignedHeaders=host, Signature=0"
        );
        let request = client
            .post(&self.url)
            .header("x-amz-target", format!("TrentService.{operation}"))
            .header("content-type", "application/x-amz-json-1.1")
            .header("authorization", authorization)
            .body(body.to_string());
        request.send().unwrap().json().unwrap()
    }

    /// Creates a key, and returns its id.
    fn create_key(&self, spec: &str, usage: &str) -> String {
        let response = self.call_operation("CreateKey", &json!({"KeySpec": spec, "KeyUsage": usage}));
        response["KeyMetadata"]["KeyId"].as_str().unwrap().into()
    }

    fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for MotoServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Starts a shard on one replica whose AWS SDK has static credentials, and reaches only `moto`.
fn start_shard(moto: &MotoServer) -> ShardFixture {
    let cluster = Cluster::start_with(1, |_, data_directory, _| {
        let mut command = build_cli_command();
        command.envs([
            ("AWS_ENDPOINT_URL", moto.url.as_str()),
            ("AWS_REGION", REGION),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY),
        ]);
        ReplicaProcess::start_with(command, data_directory, "127.0.0.1:0", &[])
    });
    ShardFixture::from_cluster(cluster, &[])
}

/// Repeats the `sign` command with `args` until it succeeds, because moto may exceed the key store timeout.
fn wait_for_signature(shard: &ShardFixture, args: &[&str]) -> String {
    wait_for("KMS to sign", || {
        let output = shard.run_as_requester(0, args);
        (output.exit_code == 0).then(|| output.stdout.trim().to_owned())
    })
}

#[test]
fn kms_signs_digests_and_computes_macs_and_an_outage_only_refuses_requests() {
    let moto = MotoServer::start();
    let ecdsa_key_id = moto.create_key("ECC_NIST_P256", "SIGN_VERIFY");
    let hmac_key_id = moto.create_key("HMAC_256", "GENERATE_VERIFY_MAC");
    let shard = start_shard(&moto);
    let purpose_lines = format!(
        r#"
        purpose.release = {{ kind = "digest", key = "kms:{ecdsa_key_id}" }}
        purpose.hook = {{ kind = "mac", key = "kms:{hmac_key_id}" }}
        purpose.missing = {{ kind = "mac", key = "kms:alias/none" }}"#
    );
    arm_purposes(&shard, &purpose_lines, &["release", "hook", "missing"]);
    write_file(&shard, "input", MAC_INPUT);

    let digest = Hash::digest("a release");
    let signature = wait_for_signature(&shard, &["sign", "release", "--digest", &digest.to_string()]);
    let verify_request = json!({
        "KeyId": ecdsa_key_id,
        "Message": encode_base64(digest.0),
        "MessageType": "DIGEST",
        "Signature": signature,
        "SigningAlgorithm": "ECDSA_SHA_256",
    });
    assert_eq!(moto.call_operation("Verify", &verify_request)["SignatureValid"], true);
    assert!(get_key_id(&shard, 0, "release").starts_with("ecdsa-p256:"));

    let mac_args = ["sign", "hook", "--mac", "input"];
    let mac = wait_for_signature(&shard, &mac_args);
    let verify_mac_request =
        json!({"KeyId": hmac_key_id, "Message": encode_base64(MAC_INPUT), "Mac": mac, "MacAlgorithm": "HMAC_SHA_256"});
    assert_eq!(moto.call_operation("VerifyMac", &verify_mac_request)["MacValid"], true);
    expect_sign_refusal(&shard, 0, &["sign", "missing", "--mac", "input"], "sign-key-store");

    moto.send_signal(Signal::STOP);
    expect_sign_refusal(&shard, 0, &mac_args, "sign-key-store");
    assert_mints_and_redeems(&shard.create_requester(0));
    moto.send_signal(Signal::CONT);
    assert_eq!(wait_for_signature(&shard, &mac_args), mac);
    assert!(!shard.cluster[0].read_log().contains(SECRET_ACCESS_KEY));
}
