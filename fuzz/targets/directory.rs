//! A replica's data directory: segments, index runs, tree files and the other files. The first byte of the input is the
//! index of a file, and the rest replaces that file.
#![no_main]

use counterfoil_fuzz::{
    corpus::write_seeds,
    frames::repair_checksums,
    memory_disk::MemoryDisk,
    replica::{SAMPLE_REPLICA, run_workload},
};

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| fuzz_directory(data));

fn fuzz_directory(data: &[u8]) {
    let Some((file_index, new_contents)) = data.split_first() else { return };
    let mut files = SAMPLE_REPLICA.files.clone();
    let Some((_, contents)) = files.get_mut(usize::from(*file_index)) else { return };
    *contents = repair_checksums(new_contents);
    let _ = run_workload(&MemoryDisk::from_files(files));
}

fn seed_corpus() {
    let indexed_files = (0..).zip(&SAMPLE_REPLICA.files);
    write_seeds("directory", indexed_files.map(|(file_index, (_, contents))| [&[file_index], &contents[..]].concat()));
}
