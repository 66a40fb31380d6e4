//! Each top-level module of the crate uses only those above it, and implements only its own types.

use std::{collections::BTreeMap, path::Path};

/// The top-level modules. Each may use only those before it. `golden` holds test fixtures, which all may use.
const LAYERS: [&str; 11] =
    ["blocking", "error", "peer", "storage", "keys", "context", "history", "member", "leader", "ceremony", "service"];

/// A source file without its comments.
struct Source {
    /// Relative to `src`.
    path: String,
    layer: String,
    code: String,
}

fn read_sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Vec::new();
    for entry in
        walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file())
    {
        let path = entry.path().strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        let layer = read_identifier(&path).to_owned();
        let text = std::fs::read_to_string(entry.path()).unwrap();
        let code_lines: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        if layer != "lib" && layer != "golden" {
            sources.push(Source { path, layer, code: code_lines.join("\n") });
        }
    }
    assert!(sources.len() >= LAYERS.len());
    sources
}

/// Returns the identifier at the start of `text`, after any white space.
fn read_identifier(text: &str) -> &str {
    text.trim_start().split(|character: char| !character.is_alphanumeric() && character != '_').next().unwrap()
}

/// Returns the first segment of each path after `prefix` in `code`, including each path in `{a::b, c}`.
fn list_first_segments<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut segments = Vec::new();
    for (prefix_offset, _) in code.match_indices(prefix) {
        let paths = &code[prefix_offset + prefix.len()..];
        segments.push(read_identifier(paths));
        let mut depth = 0;
        for (offset, character) in paths.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(character, '{' | ',') {
                segments.push(read_identifier(&paths[offset + 1..]));
            }
        }
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

#[test]
fn the_scanner_finds_plain_and_grouped_paths() {
    let code = "use crate::{a::{x, y},\n b, C,\n};\nfn f() { crate::d::g(1, h) }";
    assert_eq!(list_first_segments(code, "crate::"), ["a", "b", "C", "d"]);
}

#[test]
fn each_module_uses_only_those_above_it() {
    for Source { path, layer, code } in read_sources() {
        let Some(layer_index) = LAYERS.iter().position(|name| *name == layer) else {
            panic!("{path} is not in any of LAYERS");
        };
        for segment in list_first_segments(&code, "crate::") {
            let is_allowed = segment == "golden" || LAYERS[..=layer_index].contains(&segment);
            assert!(is_allowed, "{path} uses crate::{segment}, which is not a module above {layer}");
        }
        // A `super` path must not reach the crate root either. Unit tests are one module deeper than their file.
        let path_to_root = "super::".repeat(Path::new(&path).components().count());
        let code_outside_tests = code.split("mod tests {").next().unwrap();
        assert!(!code_outside_tests.contains(&path_to_root), "{path} reaches the crate root with {path_to_root}");
    }
}

#[test]
fn each_impl_block_is_in_the_module_of_its_type() {
    let sources = read_sources();
    let mut layer_by_type = BTreeMap::new();
    for source in &sources {
        for name in ["struct ", "enum "].into_iter().flat_map(|keyword| list_first_segments(&source.code, keyword)) {
            layer_by_type.insert(name, &source.layer);
        }
    }
    for source in &sources {
        for header in source.code.lines().filter(|line| line.starts_with("impl")) {
            let type_name = read_identifier(header.trim_end_matches([' ', '{', '}']).rsplit(' ').next().unwrap());
            // A type that is not in the map belongs to another crate.
            if let Some(type_layer) = layer_by_type.get(type_name) {
                assert_eq!(**type_layer, source.layer, "{}: {header}", source.path);
            }
        }
    }
}
