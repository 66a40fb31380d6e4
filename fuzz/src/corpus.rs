//! Seed inputs. Each target writes its seeds when it starts, so the repository holds no corpus.

use std::{fs, path::Path};

use counterfoil_verify::Hash;

/// Adds `inputs` to the corpus of the target `target_name`.
pub fn write_seeds(target_name: &str, inputs: impl IntoIterator<Item: AsRef<[u8]>>) {
    let corpus_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target_name);
    fs::create_dir_all(&corpus_directory).unwrap();
    for input in inputs {
        let file_name = format!("{:.16}", Hash::digest(&input));
        fs::write(corpus_directory.join(file_name), input).unwrap();
    }
}

/// Returns the code blocks in `docs/{file_name}` whose info string starts with `info_prefix`.
pub fn read_doc_examples(file_name: &str, info_prefix: &str) -> Vec<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(file_name);
    let markdown = fs::read_to_string(path).unwrap();
    let code_blocks = markdown.split("```").skip(1).step_by(2);
    code_blocks
        .filter(|block| block.starts_with(info_prefix))
        .filter_map(|block| Some(block.split_once('\n')?.1.into()))
        .collect()
}
