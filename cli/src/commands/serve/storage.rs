//! The flags of `serve` that configure object storage.

use std::{path::Path, time::Duration};

use bytesize::ByteSize;
use counterfoil_log::{Replica, disk::Dir};
use counterfoil_server::StorageConfig;
use counterfoil_verify::duration::parse_duration;

use crate::error::{CliError, CliResult};

#[derive(clap::Args)]
#[command(next_help_heading = "Object storage")]
pub struct StorageArgs {
    /// Move sealed segments to s3://BUCKET/PREFIX, configured by the AWS_… variables. The data directory remembers it
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// Replace the lost replica whose bucket this is, and import its contents. Pass it once
    #[arg(long, requires = "bucket")]
    recover: bool,
    /// The maximum disk space for cached copies of moved segments
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    cache_size: ByteSize,
    /// Move entries after this long, even if their segment is not full
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    move_after: Duration,
    /// Keep every feed's checkpoint and tiles as static files in this directory or s3://BUCKET/PREFIX
    #[arg(long, value_name = "DIRECTORY_OR_URL")]
    publish: Option<String>,
    /// The interval between updates of those files
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    publish_interval: Duration,
}

impl StorageArgs {
    /// Returns the configuration for the replica in `data_directory`. `is_joining` is true with `--join`.
    pub fn into_config(self, data_directory: &Path, is_joining: bool) -> CliResult<StorageConfig> {
        // Without keys or an invite, starting would create a new cluster in the directory.
        if self.recover && !is_joining && !Replica::exists(&Dir::local(data_directory))? {
            return Err(CliError::usage(format!(
                "a bucket holds no keys, and nor does {}; \
                 `counterfoil restore` a backup of them first, or pass --join with a new invite",
                data_directory.display()
            )));
        }
        Ok(StorageConfig {
            bucket: self.bucket,
            recover: self.recover,
            cache_bytes: self.cache_size.as_u64(),
            upload_delay: self.move_after,
            publish_target: self.publish,
            publish_interval: self.publish_interval,
        })
    }
}
