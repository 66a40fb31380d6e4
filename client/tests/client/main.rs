//! Tests of the client against scripted HTTP servers on loopback.

mod appending;
mod configuration;
mod mock;
mod responses;
mod retries;
mod streams;
mod verification;
