//! Object storage with blocking calls that each have a timeout: a prefix of an S3 bucket, or a local directory.

use std::{
    error::Error as _,
    io,
    ops::Range,
    path::{Component, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    Attribute, Attributes, ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, PutOptions, RetryConfig,
    RetryError,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    local::LocalFileSystem,
    path::Path,
    prefix::PrefixStore,
};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

use crate::{BucketFailure, Error, InvalidInput, Result};

/// The start of an S3 bucket's URL.
pub const S3_SCHEME: &str = "s3://";
/// The timeout of a request, extended by one second for each [`MIN_BYTES_PER_SECOND`] bytes that it carries.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: u64 = 256 << 10;
/// Larger than any segment.
const MAX_OBJECT_BYTES: u64 = 256 << 20;
const PARALLEL_WRITES: usize = 16;
const MAX_RETRIES: usize = 3;
const MAX_ERROR_CODE_LENGTH: usize = 63;
const RANGE_NOT_SATISFIABLE: u16 = 416;

/// An object to write, with the headers that a web server should serve it with.
pub struct Upload {
    pub key: String,
    pub bytes: Bytes,
    pub content_type: &'static str,
    pub cache_control: &'static str,
}

/// A blocking client for the objects under one prefix.
pub struct Bucket {
    url: String,
    store: Arc<dyn ObjectStore>,
    /// A dedicated runtime, so that any thread can block on it and it takes no time from the threads that serve
    /// sockets.
    runtime: Option<Runtime>,
    closed: CancellationToken,
}

impl Bucket {
    /// Opens `location`: `s3://BUCKET/PREFIX` as the `AWS_…` variables configure it, or a directory. It sends no
    /// request.
    pub fn open(location: &str) -> Result<Self> {
        Self::open_with_builder(location, AmazonS3Builder::from_env())
    }

    /// Like [`Self::open`], with the S3 settings in `builder`.
    pub fn open_with_builder(location: &str, builder: AmazonS3Builder) -> Result<Self> {
        if !location.contains("://") {
            let directory = resolve_directory(location).map_err(Error::io(location.as_ref()))?;
            let prefix = Path::from_absolute_path(&directory).map_err(|cause| {
                InvalidInput::InvalidBucketDirectory { path: directory.clone(), cause: cause.into() }
            })?;
            let files = LocalFileSystem::new().with_fsync(true).with_automatic_cleanup(true);
            return Self::from_store(&directory.to_string_lossy(), Arc::new(PrefixStore::new(files, prefix)));
        }
        // The error omits `location`, because a URL may contain a password.
        let (name, prefix) = parse_s3_url(location).ok_or(InvalidInput::MalformedBucketUrl)?;
        let url = format!("{S3_SCHEME}{name}/{prefix}").trim_end_matches('/').to_owned();
        validate_settings(&builder)?;
        let store = builder
            .with_bucket_name(name)
            .with_retry(RetryConfig {
                max_retries: MAX_RETRIES,
                retry_timeout: REQUEST_TIMEOUT,
                ..RetryConfig::default()
            })
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "1h")
            .build()
            .map_err(|cause| InvalidInput::InvalidBucketSettings { url: url.clone(), cause: cause.into() })?;
        Self::from_store(&url, Arc::new(PrefixStore::new(store, prefix)))
    }

    /// Wraps any `store`. `url` identifies it in messages.
    pub fn from_store(url: &str, store: Arc<dyn ObjectStore>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("bucket")
            .enable_all()
            .build()
            .map_err(Error::io(url.as_ref()))?;
        Ok(Self { url: url.into(), store, runtime: Some(runtime), closed: CancellationToken::new() })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Whether either bucket's prefix contains the other's.
    pub fn overlaps(&self, other: &Self) -> bool {
        let [own_prefix, other] = [self, other].map(|bucket| format!("{}/", bucket.url));
        own_prefix.starts_with(&other) || other.starts_with(&own_prefix)
    }

    /// Cancels the calls in progress and fails later ones, so that an unresponsive server cannot delay shutdown.
    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Reads a whole object, or returns `None` if the server reports that `key` does not exist.
    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.get_range(key, None)
    }

    /// Like [`Self::get`]. With a `range`, reads as much of it as the object has.
    pub fn get_range(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let options = GetOptions::new().with_range(range);
        let store = self.store.clone();
        let path = Path::from(key);
        self.run_request(async move {
            let response = match with_timeout(0, store.get_opts(&path, options)).await? {
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                Err(error) if find_status(&error) == Some(RANGE_NOT_SATISFIABLE) => return Ok(Some(Bytes::new())),
                other => other.map_err(to_bucket_failure)?,
            };
            match response.range.end - response.range.start {
                // No valid object is this large, so it is returned as one with the wrong content.
                MAX_OBJECT_BYTES.. => Ok(Some(Bytes::new())),
                length => with_timeout(length, response.bytes()).await?.map(Some).map_err(to_bucket_failure),
            }
        })
    }

    /// Writes one private binary object.
    pub fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let content_type = "application/octet-stream";
        self.put_all(vec![Upload { key: key.into(), bytes, content_type, cache_control: "no-store" }])
    }

    /// Writes `uploads` concurrently, in no particular order. Each object is written atomically.
    pub fn put_all(&self, uploads: Vec<Upload>) -> Result<()> {
        let store = self.store.clone();
        let stores_headers = self.url.starts_with(S3_SCHEME);
        let total_bytes = uploads.iter().map(|upload| upload.bytes.len() as u64).sum();
        let put = move |Upload { key, bytes, content_type, cache_control }| {
            let headers = [(Attribute::ContentType, content_type), (Attribute::CacheControl, cache_control)];
            let attributes: Attributes = headers.into_iter().filter(|_| stores_headers).collect();
            let store = store.clone();
            let options = PutOptions { attributes, ..PutOptions::default() };
            async move {
                with_timeout(total_bytes, store.put_opts(&key.into(), bytes.into(), options))
                    .await?
                    .map(drop)
                    .map_err(to_bucket_failure)
            }
        };
        let puts: Vec<_> = uploads.into_iter().map(put).collect();
        self.run_request(stream::iter(puts).buffer_unordered(PARALLEL_WRITES).try_collect())
    }

    /// Lists every key under `prefix`, sorted.
    pub fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let store = self.store.clone();
        let prefix = Path::from(prefix);
        self.run_request(async move {
            let mut listing = store.list(Some(&prefix));
            let mut keys = Vec::new();
            while let Some(object) = with_timeout(0, listing.next()).await? {
                keys.push(object.map_err(to_bucket_failure)?.location.to_string());
            }
            keys.sort();
            Ok(keys)
        })
    }

    /// Deletes the object `key`, if it exists.
    pub fn delete(&self, key: &str) -> Result<()> {
        let store = self.store.clone();
        let path = Path::from(key);
        self.run_request(async move {
            match with_timeout(0, store.delete(&path)).await? {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                other => other.map_err(to_bucket_failure),
            }
        })
    }

    pub(crate) fn unavailable_error(&self, cause: BucketFailure) -> Error {
        Error::BucketUnavailable { bucket: self.url.clone(), cause }
    }

    /// Runs `request` on the bucket's runtime, and blocks until it completes or the bucket is closed.
    fn run_request<T: Send + 'static>(
        &self,
        request: impl Future<Output = Result<T, BucketFailure>> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        // object_store logs each retry, which in an outage is twice a second. The caller reports the failure once.
        let request = request.with_subscriber(NoSubscriber::new());
        if let Some(runtime) = &self.runtime {
            runtime.spawn(self.closed.clone().run_until_cancelled_owned(async move { sender.send(request.await) }));
        }
        receiver.recv().unwrap_or(Err(BucketFailure::Cancelled)).map_err(|cause| self.unavailable_error(cause))
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // Dropping a runtime normally would panic on a thread of another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The absolute path of `directory` without `..`, which keys cannot contain. Its last components need not exist yet.
fn resolve_directory(directory: &str) -> io::Result<PathBuf> {
    std::path::absolute(directory)?.components().try_fold(PathBuf::new(), |path, part| match part {
        Component::ParentDir => path.join(part).canonicalize(),
        _ => Ok(path.join(part)),
    })
}

/// The bucket name and the prefix in `url`.
fn parse_s3_url(url: &str) -> Option<(&str, Path)> {
    let rest = url.strip_prefix(S3_SCHEME)?;
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = rest.chars().all(|character| character.is_ascii_alphanumeric() || "-_.=/".contains(character));
    (is_plain && !name.is_empty()).then_some((name, Path::parse(prefix).ok()?))
}

/// Rejects settings that object_store checks only when it sends a request, where most of them cause a panic.
fn validate_settings(builder: &AmazonS3Builder) -> Result<()> {
    use AmazonS3ConfigKey::{AccessKeyId, Client, Endpoint, Region, S3Endpoint, Token};
    let is_printable = |value: &str| value.chars().all(|character| character.is_ascii_graphic());
    for (key, name) in [(AccessKeyId, "AWS_ACCESS_KEY_ID"), (Token, "AWS_SESSION_TOKEN"), (Region, "AWS_REGION")] {
        if !builder.get_config_value(&key).is_none_or(|value| is_printable(&value)) {
            return Err(InvalidInput::MalformedVariable { variable: name }.into());
        }
    }
    let Some(endpoint) = builder.get_config_value(&S3Endpoint).or(builder.get_config_value(&Endpoint)) else {
        return Ok(());
    };
    let url = reqwest::Url::parse(&endpoint).ok().filter(|_| is_printable(&endpoint) && !endpoint.contains('@'));
    let allows_http =
        builder.get_config_value(&Client(ClientConfigKey::AllowHttp)).is_some_and(|value| value == "true");
    match url.as_ref().map(reqwest::Url::scheme) {
        Some("https") => Ok(()),
        Some("http") if allows_http => Ok(()),
        Some("http") => Err(InvalidInput::UnencryptedEndpoint.into()),
        _ => Err(InvalidInput::MalformedEndpoint.into()),
    }
}

/// Awaits `request`, with the timeout for a transfer of `byte_count` bytes.
async fn with_timeout<T>(byte_count: u64, request: impl Future<Output = T>) -> Result<T, BucketFailure> {
    let timeout = REQUEST_TIMEOUT + Duration::from_secs(byte_count / MIN_BYTES_PER_SECOND);
    tokio::time::timeout(timeout, request).await.map_err(|_| BucketFailure::Timeout { seconds: timeout.as_secs() })
}

fn iter_causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |cause| (*cause).source())
}

fn find_retry_error(error: &object_store::Error) -> Option<&RetryError> {
    iter_causes(error).find_map(|cause| cause.downcast_ref())
}

fn find_status(error: &object_store::Error) -> Option<u16> {
    Some(find_retry_error(error)?.status()?.as_u16())
}

/// Keeps only the status and the code of an error response, because S3 can quote the session token in the rest.
fn to_bucket_failure(error: object_store::Error) -> BucketFailure {
    let Some((request, status)) = find_retry_error(&error).and_then(|request| Some((request, request.status()?)))
    else {
        let detail = iter_causes(&error).last().map_or_else(|| error.to_string(), ToString::to_string);
        return BucketFailure::Transport { detail };
    };
    let code = request.body().and_then(|body| Some(body.split_once("<Code>")?.1.split_once('<')?.0));
    let code = code.filter(|code| code.len() <= MAX_ERROR_CODE_LENGTH && code.chars().all(char::is_alphanumeric));
    BucketFailure::Status { status, code: code.map(Into::into) }
}
