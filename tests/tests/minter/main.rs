//! Capabilities, fencing and the ceremony, on real processes. These tests cover the claims M1 to M6.

mod byzantine_minter;
mod capabilities;
mod ceremony;
mod chaos;
mod clocks;
mod etcd;
mod recovery;
mod split_brain;
mod support;
