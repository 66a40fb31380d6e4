//! Shards that are fenced by a real etcd cluster.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use counterfoil_api::ErrorCode;
use counterfoil_tests::{
    etcd::{EtcdCluster, find_free_address},
    process::{Cluster, CommandOutput, EXIT_USAGE, ReplicaProcess, Signal, build_cli_command, wait_for_convergence},
    shard::{RUNTIME, ShardFixture, get_shard_status, retry_while_unavailable},
    wait_for, wait_until,
};
use counterfoil_verify::Hash;
use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use serde_json::json;

use crate::support::{
    assert_mint_fails, assert_mints_and_redeems, build_mint_options, expect_error_code, redeem_capability,
    restart_all_replicas, wait_for_alarm,
};

/// The documented five seconds, plus a margin for a machine that runs other tests.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(15);
/// This exceeds the number of operations that etcd allows in one transaction.
const CONCURRENT_MINT_COUNT: usize = 400;
const MINTS_PER_COMPACTION_CHECK: usize = 50;

/// Starts a shard on `etcd`, and waits until every standby has fetched the feed's key, which it needs to take over.
fn start_shard(etcd: &EtcdCluster, replica_count: usize) -> ShardFixture {
    let shard = ShardFixture::from_cluster(Cluster::start(replica_count, &["--etcd", &etcd.format_endpoints()]), &[]);
    wait_until("the standbys to fetch the key", || shard.cluster.replicas.iter().all(has_key_file));
    shard
}

fn has_key_file(replica: &ReplicaProcess) -> bool {
    let mut entries = fs::read_dir(&replica.data_directory).unwrap();
    entries.any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with("signer-"))
}

/// Returns the value of the shard's fence key, if etcd has one.
fn read_fence(etcd: &EtcdCluster) -> Option<String> {
    let keys = etcd.run_etcdctl(&["get", "--prefix", "/counterfoil/", "--keys-only"]).expect_success();
    let fence_key = keys.lines().find(|key| key.ends_with("/fence"))?;
    Some(etcd.run_etcdctl(&["get", fence_key]).expect_success())
}

fn read_revision(etcd: &EtcdCluster) -> String {
    let statuses = etcd.run_etcdctl(&["endpoint", "status", "-w", "json"]).assert_exit_code(0).parse_json();
    statuses[0]["Status"]["header"]["revision"].to_string()
}

#[test]
fn a_standby_takes_over_with_the_epoch_unchanged_and_a_paused_minter_writes_nothing() {
    let mut etcd = EtcdCluster::start(3);
    let mut shard = start_shard(&etcd, 3);
    let first_minter_index = shard.find_minter_index(0);
    let status_before = get_shard_status(&shard.cluster[0], "main");
    let minter_requester = shard.create_requester(first_minter_index);
    let standby_requester = shard.create_requester((first_minter_index + 1) % 3);
    let raced = standby_requester.mint("raced");
    let unspent = standby_requester.mint("unspent");

    shard.cluster.replicas[first_minter_index].send_signal(Signal::STOP);
    let paused_at = Instant::now();
    thread::scope(|scope| {
        let paused_attempt = scope.spawn(|| redeem_capability(&minter_requester, &raced, "at-the-paused-minter"));
        assert_eq!(redeem_capability(&standby_requester, &raced, "at-its-successor"), Ok(()));
        shard.cluster.replicas[first_minter_index].send_signal(Signal::CONT);
        assert_eq!(paused_attempt.join().unwrap(), Err(ErrorCode::Spent));
    });
    let elapsed = paused_at.elapsed();
    assert!(elapsed < FAILOVER_TIMEOUT, "the failover took {elapsed:?}");
    wait_for_convergence(&shard.cluster.replicas);
    let status_after = get_shard_status(&shard.cluster[first_minter_index], "main");
    assert_eq!(status_after["epoch"], status_before["epoch"]);
    assert!(status_after["token"].as_u64() > status_before["token"].as_u64(), "{status_after}");
    assert_eq!(shard.cluster[first_minter_index].get_status()["forks"], json!([]));

    // One etcd node and the minter fail together.
    let second_minter_index = shard.find_minter_index(first_minter_index);
    etcd.nodes[0].kill();
    shard.cluster.replicas[second_minter_index].kill();
    let requester = shard.create_requester((second_minter_index + 1) % 3);
    assert_eq!(redeem_capability(&requester, &unspent, "first"), Ok(()));
    assert_eq!(redeem_capability(&requester, &raced, "again"), Err(ErrorCode::Spent));

    // Without a quorum of etcd the fence cannot be written, so no batch commits.
    etcd.nodes[1].kill();
    assert_mint_fails(&requester, ErrorCode::NoMajority);
    etcd.nodes[0].restart();
    assert_mints_and_redeems(&requester);
}

#[test]
fn a_batch_in_the_outbox_is_finished_by_the_successor() {
    let etcd = EtcdCluster::start(1);
    let mut shard = start_shard(&etcd, 3);
    // The standbys are killed with the batch unread in their sockets, and the minter's copy of the feed is deleted.
    // The minter writes the batch only if it has not yet detected the loss of its majority, so this may repeat.
    let (capability, minter_index) = wait_for("a batch that only etcd stores", || {
        shard.wait_until_all_voting();
        let capability = shard.create_requester(0).mint("a request");
        let minter_index = shard.find_minter_index(0);
        let standby_indexes = [(minter_index + 1) % 3, (minter_index + 2) % 3];
        let previous_fence = read_fence(&etcd);
        for index in standby_indexes {
            shard.cluster.replicas[index].send_signal(Signal::STOP);
        }
        let result = shard.create_requester(minter_index).try_redeem(&capability, "interrupted");
        shard.cluster.replicas[minter_index].send_signal(Signal::STOP);
        for index in standby_indexes {
            shard.cluster.replicas[index].kill();
        }
        assert_eq!(expect_error_code(result), ErrorCode::NoMajority);
        let is_in_outbox = read_fence(&etcd) != previous_fence;

        shard.cluster.replicas[minter_index].kill();
        let origin_hash = Hash::digest(capability.proof().checkpoint.origin());
        let feed_directory = shard.cluster[minter_index].data_directory.join(format!("feeds/{origin_hash:.32}.00"));
        fs::remove_dir_all(feed_directory).unwrap();
        restart_all_replicas(&mut shard);
        is_in_outbox.then_some((capability, minter_index))
    });
    let requester = shard.create_requester((minter_index + 1) % 3);
    assert_eq!(redeem_capability(&requester, &capability, "another"), Err(ErrorCode::Spent));
    assert_eq!(redeem_capability(&requester, &capability, "interrupted"), Ok(()));
}

#[test]
fn old_batches_are_compacted_and_a_full_etcd_raises_an_alarm() {
    let etcd = EtcdCluster::start_at(&[find_free_address()], "http", &["--quota-backend-bytes", "8000000"], &[]);
    let shard = start_shard(&etcd, 1);
    let requester = shard.create_requester(0);
    requester.mint("before etcd is full");
    let filler = "x".repeat(100_000);
    wait_until("etcd to exceed its quota", || etcd.run_etcdctl(&["put", "filler", &filler]).exit_code != 0);
    assert_mint_fails(&requester, ErrorCode::NoMajority);
    wait_for_alarm(&shard.cluster[0], "defragment");

    etcd.run_etcdctl(&["compact", &read_revision(&etcd)]).expect_success();
    etcd.run_etcdctl(&["defrag"]).expect_success();
    etcd.run_etcdctl(&["alarm", "disarm"]).expect_success();
    assert_mints_and_redeems(&requester);

    let options = build_mint_options();
    let mints = (0..CONCURRENT_MINT_COUNT).map(|_| requester.client.mint(&requester.key, &options));
    assert!(RUNTIME.block_on(join_all(mints)).iter().any(Result::is_ok));

    let revision = read_revision(&etcd);
    wait_until("the minter to compact etcd", || {
        for _ in 0..MINTS_PER_COMPACTION_CHECK {
            retry_while_unavailable(|| requester.try_mint(&options)).unwrap();
        }
        etcd.run_etcdctl(&["get", "filler", "--rev", &revision]).stderr.contains("compacted")
    });
}

#[test]
fn a_minter_restarted_without_its_etcd_flag_does_not_mint_and_names_the_flag_in_an_alarm() {
    let etcd = EtcdCluster::start(1);
    let mut shard = start_shard(&etcd, 1);
    let requester = shard.create_requester(0);
    assert_mints_and_redeems(&requester);

    let etcd_flags = std::mem::take(&mut shard.cluster.replicas[0].flags);
    shard.cluster.replicas[0].restart();
    wait_for_alarm(&shard.cluster[0], "--etcd");
    // The minter's term fails to start in the background, so a request finds a shard with no minter.
    assert_mint_fails(&requester, ErrorCode::NoMajority);

    shard.cluster.replicas[0].flags = etcd_flags;
    shard.cluster.replicas[0].restart();
    assert_mints_and_redeems(&requester);
}

/// The paths of a CA certificate, and of a certificate and key that both etcd and its clients use.
struct TlsFiles {
    ca: String,
    certificate: String,
    key: String,
}

/// Writes `contents` to the file `name` in `directory`, and returns its path.
fn create_file(directory: &Path, name: &str, contents: &str) -> String {
    let path = directory.join(name);
    fs::write(&path, contents).unwrap();
    path.display().to_string()
}

fn create_tls_files(directory: &Path, etcd_ip: IpAddr) -> TlsFiles {
    let mut ca_params = CertificateParams::default();
    ca_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca_params.distinguished_name.push(DnType::CommonName, "authority");
    let ca = CertifiedIssuer::self_signed(ca_params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.subject_alt_names = [etcd_ip, Ipv4Addr::LOCALHOST.into()].map(SanType::IpAddress).into();
    TlsFiles {
        ca: create_file(directory, "ca", &ca.pem()),
        certificate: create_file(directory, "cert", &params.signed_by(&key, &ca).unwrap().pem()),
        key: create_file(directory, "key", &key.serialize_pem()),
    }
}

/// Adds the user `minter`, who can access only the product's keys, and enables authentication.
fn enable_authentication(etcd: &EtcdCluster) {
    let commands: [&[&str]; _] = [
        &["user", "add", "root:root-secret"],
        &["user", "add", "minter:minter-secret"],
        &["role", "add", "minter"],
        &["role", "grant-permission", "minter", "--prefix", "readwrite", "/counterfoil/"],
        &["user", "grant-role", "minter", "minter"],
        &["auth", "enable"],
    ];
    for command in commands {
        etcd.run_etcdctl(command).expect_success();
    }
}

#[test]
fn etcd_is_reached_with_tls_a_client_certificate_and_a_password() {
    let temp_directory = tempfile::tempdir().unwrap();
    let directory = temp_directory.path();
    let address = find_free_address();
    let TlsFiles { ca, certificate, key } = create_tls_files(directory, address.ip());
    let server_tls_flags = ["--cert-file", &certificate, "--key-file", &key, "--trusted-ca-file", &ca];
    let server_flags = [&server_tls_flags[..], &["--client-cert-auth", "--bcrypt-cost", "4"]].concat();
    let etcdctl_flags = ["--cacert", &ca, "--cert", &certificate, "--key", &key];
    let etcd = EtcdCluster::start_at(&[address], "https", &server_flags, &etcdctl_flags);
    enable_authentication(&etcd);

    let endpoints = etcd.format_endpoints();
    let password_file = create_file(directory, "password", "minter-secret\r\n");
    let tls_flags = ["--etcd", &endpoints, "--etcd-ca", &ca, "--etcd-cert", &certificate, "--etcd-key", &key];
    let user_flags = ["--etcd-user", "minter", "--etcd-password-file", &password_file];
    let mut shard = ShardFixture::from_cluster(Cluster::start(1, &[&tls_flags[..], &user_flags].concat()), &[]);
    assert_mints_and_redeems(&shard.create_requester(0));

    fs::write(&password_file, "wrong-secret").unwrap();
    shard.cluster.replicas[0].restart();
    // The alarm includes etcd's own message.
    wait_for_alarm(&shard.cluster[0], "authentication failed");
    assert!(!shard.cluster[0].read_log().contains("-secret"));

    // A password with a plain HTTP endpoint that is not loopback is refused at startup, before any connection.
    let plain_http_url = "http://etcd.invalid:2379";
    let mut command = build_cli_command();
    command.args(["serve", "--listen", "127.0.0.1:0", "--etcd", plain_http_url]).args(user_flags);
    CommandOutput::capture(command.arg("--dir").arg(directory.join("other")))
        .assert_exit_code(EXIT_USAGE)
        .assert_output_contains(plain_http_url)
        .assert_output_contains("https");
}
