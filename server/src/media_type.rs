//! The values of `Content-Type` that the API uses.

pub const BINARY: &str = "application/octet-stream";
pub const CSV: &str = "text/csv; charset=utf-8";
pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/x-ndjson";
pub const JSON_SEQUENCE: &str = "application/json-seq";
pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
pub const PROBLEM_JSON: &str = "application/problem+json";
pub const TEXT: &str = "text/plain; charset=utf-8";
pub const TLOG_SIZE: &str = "text/x.tlog.size";
