//! The command line: the real binary, on real files.

mod conventions;
mod data_directory;
mod end_to_end;
mod input_errors;
mod input_forms;
mod streaming;
mod support;
mod tessera_vectors;
