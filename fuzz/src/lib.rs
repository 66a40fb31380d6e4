//! Support code for the fuzz targets: corpus seeding, round-trip checks, checksum repair and a sample replica.

pub mod corpus;
pub mod frames;
pub mod memory_disk;
pub mod replica;
pub mod round_trip;
pub mod samples;
