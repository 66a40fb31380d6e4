//! One MinIO server on loopback, shared by every test in the process.

use std::{
    env, fs,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use counterfoil_log::bucket::Bucket;
use counterfoil_tests::{wait_for, workspace_root};
use counterfoil_verify::Hash;
use object_store::aws::AmazonS3Builder;

pub const BUCKET_NAME: &str = "receipts";
const ACCESS_KEY_ID: &str = "counterfoil";
/// Runs the executable `$1` at the address `$2` in the directory `$3`. A static is never dropped, so this script
/// stops the server and removes the directory when its standard input closes at the exit of the test process.
const SUPERVISOR_SCRIPT: &str = r#"
    exec 3<&0
    ("$1" server --quiet --address "$2" "$3/data" & echo $! > "$3/pid"; wait; touch "$3/exited") > "$3/log" 2>&1 &
    read -r _ <&3
    [ -e "$3/exited" ] || kill -KILL "$(cat "$3/pid")"
    wait
    rm -rf "$3"
"#;

pub struct MinioServer {
    pub address: SocketAddr,
    pub secret_key: String,
    _supervisor: Child,
}

impl MinioServer {
    /// Returns the shared server, which the first call starts. Panics if MinIO is not installed.
    pub fn get_shared() -> &'static Self {
        static SERVER: LazyLock<MinioServer> = LazyLock::new(|| {
            let executable = find_executable();
            wait_for("a free port for MinIO", || MinioServer::try_start(&executable))
        });
        &SERVER
    }

    /// Returns `None` if the server exits at startup, as it does if another process has bound the port first.
    fn try_start(executable: &Path) -> Option<Self> {
        let directory = tempfile::tempdir().unwrap().keep();
        fs::create_dir_all(directory.join("data").join(BUCKET_NAME)).unwrap();
        let secret_key = format!("{:.32}", Hash(rand::random()));
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("/bin/sh");
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &directory);
        command.env("MINIO_ROOT_USER", ACCESS_KEY_ID).env("MINIO_ROOT_PASSWORD", &secret_key);
        // By default MinIO checks for updates, and its console listens on every interface.
        command.envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|variable| (variable, "off")));
        // By default MinIO reserves a gigabyte for buffers, and rejects a directory on the root disk.
        command.env("MINIO_CI_CD", "on");
        command.args(["-c", SUPERVISOR_SCRIPT, "sh"]).arg(executable).arg(address.to_string()).arg(&directory);
        let supervisor = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

        let server = Self { address, secret_key, _supervisor: supervisor };
        let bucket = server.open_bucket(address, &format!("s3://{BUCKET_NAME}"));
        let is_ready = wait_for("MinIO to start", || match bucket.put("ready", "yes".into()) {
            Ok(()) => Some(true),
            Err(_) => directory.join("exited").exists().then_some(false),
        });
        is_ready.then_some(server)
    }

    /// Returns the variables that point a client at `endpoint`. They include static credentials, so that no client
    /// queries a metadata service.
    pub fn build_environment(&self, endpoint: SocketAddr) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{endpoint}")),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID.into()),
            ("AWS_SECRET_ACCESS_KEY", self.secret_key.clone()),
        ]
    }

    /// Opens `url` through `endpoint`, which is the address of this server or of a proxy for it.
    pub fn open_bucket(&self, endpoint: SocketAddr, url: &str) -> Bucket {
        let mut builder = AmazonS3Builder::new();
        for (variable, value) in self.build_environment(endpoint) {
            builder = builder.with_config(variable.to_lowercase().parse().unwrap(), value);
        }
        Bucket::open_with_builder(url, builder).unwrap()
    }
}

fn find_executable() -> PathBuf {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let directories = std::iter::once(workspace_root().join("target/minio/bin")).chain(env::split_paths(&search_path));
    let executable = directories.map(|directory| directory.join("minio")).find(|path| path.is_file());
    executable.expect("minio is in neither target/minio/bin nor PATH; scripts/test installs it")
}
