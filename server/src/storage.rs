//! Object storage: uploading segments to one bucket, and publishing tiles to another.

use std::{io, sync::Arc, thread::JoinHandle, time::Duration};

use counterfoil_log::{
    Replica,
    archive::{Archive, SegmentUploader},
    bucket::Bucket,
    disk::Dir,
    site::TilePublisher,
};

use crate::{app::App, config::StorageConfig, error::StartError, maintenance::spawn_periodic_job};

/// The minimum delay after a run that left no work.
const MIN_IDLE_INTERVAL: Duration = Duration::from_millis(250);
/// The minimum delay after a run that failed.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The configured buckets, before the replica is opened.
pub struct Storage {
    config: StorageConfig,
    local_directory: Dir,
    archive: Option<Arc<Archive>>,
    publish_bucket: Option<Arc<Bucket>>,
}

impl Storage {
    /// Opens the buckets in `config`, or the segment bucket that is saved in `local_directory`.
    pub fn open(config: &StorageConfig, local_directory: &Dir) -> Result<Self, StartError> {
        let saved_url = Archive::load_bucket_url(local_directory)?;
        let archive = match config.bucket.as_ref().or(saved_url.as_ref()) {
            Some(url) => Some(Archive::new(local_directory.clone(), Bucket::open(url)?)?),
            None => None,
        };
        let publish_bucket = config.publish_target.as_deref().map(Bucket::open).transpose()?.map(Arc::new);
        if let Some(archive) = &archive
            && let Some(publish_bucket) = &publish_bucket
            && archive.bucket().overlaps(publish_bucket)
        {
            return Err(StartError::PublishTargetOverlapsBucket);
        }
        Ok(Self { config: config.clone(), local_directory: local_directory.clone(), archive, publish_bucket })
    }

    /// The directory in which to open the replica. With an archive, it also reads uploaded segments.
    pub fn replica_directory(&self) -> Dir {
        self.archive.as_ref().map_or_else(|| self.local_directory.clone(), Archive::directory)
    }

    /// Binds the archive to `replica`, and recovers its segments if the configuration asks for that.
    pub fn attach_replica(self, replica: &Arc<Replica>) -> counterfoil_log::Result<StorageJobs> {
        let uploader = match &self.archive {
            Some(archive) => Some(archive.attach_replica(replica, self.config.cache_bytes, self.config.recover)?),
            None => None,
        };
        Ok(StorageJobs { storage: self, uploader })
    }

    fn close_buckets(&self) {
        if let Some(archive) = &self.archive {
            archive.bucket().close();
        }
        if let Some(publish_bucket) = &self.publish_bucket {
            publish_bucket.close();
        }
    }
}

/// The upload and publication jobs, before their threads are spawned.
pub struct StorageJobs {
    storage: Storage,
    uploader: Option<SegmentUploader>,
}

impl StorageJobs {
    /// Spawns a thread for each configured job, and a task that closes the buckets at shutdown.
    pub fn spawn_threads(self, app: &Arc<App>) -> io::Result<Vec<JoinHandle<()>>> {
        let Self { storage, uploader } = self;
        let mut threads = Vec::new();
        if let Some(mut uploader) = uploader {
            let upload_delay = storage.config.upload_delay;
            threads.push(spawn_periodic_job(app, "uploader", Duration::ZERO, move |app| {
                let result = uploader.run_maintenance(upload_delay);
                finish_run(app, "cannot maintain the bucket", result, MIN_IDLE_INTERVAL)
            })?);
        }
        if let Some(publish_bucket) = &storage.publish_bucket {
            let mut publisher = TilePublisher::new(publish_bucket.clone());
            let publish_interval = storage.config.publish_interval.max(MIN_IDLE_INTERVAL);
            threads.push(spawn_periodic_job(app, "publisher", MIN_IDLE_INTERVAL, move |app| {
                let result = publisher.publish_feeds(app.store());
                finish_run(app, "cannot publish", result, publish_interval)
            })?);
        }
        let stopped = app.stopped.clone();
        tokio::spawn(async move {
            stopped.cancelled().await;
            storage.close_buckets();
        });
        Ok(threads)
    }
}

/// Records `result`, which is true if more work is due, and returns the delay before the job's next run.
fn finish_run(
    app: &App,
    alarm_prefix: &str,
    result: counterfoil_log::Result<bool>,
    idle_interval: Duration,
) -> Duration {
    // Closing a bucket at shutdown fails its requests in progress, which is not an alarm.
    if !app.stopped.is_cancelled() {
        app.record_job_result(alarm_prefix, &result);
    }
    match result {
        Ok(true) => Duration::ZERO,
        Ok(false) => idle_interval,
        Err(_) => idle_interval.max(MIN_RETRY_DELAY),
    }
}
