//! Claims L1 to L3 of CLAIMS.md, tested on an in-memory disk that injects I/O errors, power loss and corruption.

mod corruption;
mod fault_run;
mod faults;
mod group_commit;
mod index;
mod instrumented_disk;
mod invariants;
mod proofs;
mod support;
