//! Segments in a bucket, and tiles on a static site.

mod crashes;
mod minio;
mod support;
