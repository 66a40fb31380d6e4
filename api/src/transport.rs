//! Constants and helpers that the server and its clients share.

use std::net::IpAddr;

/// The request header that makes a retry of `POST /v1/tokens`, `POST /v1/cases` or a case edit safe.
pub const IDEMPOTENCY_KEY_HEADER: &str = "Idempotency-Key";

/// Formats the innermost source of `error`, which usually identifies what to fix.
pub fn format_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// Formats `error` followed by each of its sources, separated by colons. A source is omitted if the text so far
/// already includes it.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for source in std::iter::successors(error.source(), |source| source.source()) {
        let source_message = source.to_string();
        if !message.contains(&source_message) {
            message = format!("{message}: {source_message}");
        }
    }
    message
}

/// Returns true if `host` is `localhost` or a loopback address. An IPv6 address may be in brackets.
pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use std::{error::Error, fmt};

    use super::*;

    #[derive(Debug)]
    struct ChainedError(&'static str, Option<Box<ChainedError>>);

    impl fmt::Display for ChainedError {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str(self.0)
        }
    }

    impl Error for ChainedError {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(self.1.as_deref()?)
        }
    }

    #[test]
    fn error_chain_shows_each_cause_once() {
        let root = ChainedError("disk full", None);
        let error =
            ChainedError("cannot start", Some(ChainedError("write failed: disk full", Some(root.into())).into()));
        assert_eq!(format_error_chain(&error), "cannot start: write failed: disk full");
        assert_eq!(format_root_cause(&error), "disk full");
    }

    #[test]
    fn only_localhost_and_loopback_addresses_are_loopback() {
        for host in ["localhost", "127.0.0.1", "127.8.0.1", "::1", "[::1]"] {
            assert!(is_loopback_host(host), "{host}");
        }
        for host in ["", "0.0.0.0", "localhost.example", "127.0.0.1.example"] {
            assert!(!is_loopback_host(host), "{host}");
        }
    }
}
