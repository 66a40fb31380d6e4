//! Reads the named examples in docs/formats.md.

pub const FORMATS_PAGE: &str = include_str!("../../../docs/formats.md");

/// Returns the fenced block whose info string has `name` as its second word.
pub fn get_example(name: &str) -> &'static str {
    let mut blocks = FORMATS_PAGE.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let block = blocks.find(|(info, _)| info.split(' ').nth(1) == Some(name));
    let (_, content) = block.unwrap_or_else(|| panic!("docs/formats.md has no example named {name}"));
    content
}

/// Returns the value after `label` in the example `name`, joined with the indented lines below it.
pub fn get_example_value(name: &str, label: &str) -> String {
    let prefix = format!("{label}  ");
    let mut lines = get_example(name).lines().skip_while(|line| !line.starts_with(&prefix));
    let first_line = lines.next().unwrap_or_else(|| panic!("the example {name} has no label {label}"));
    let continuation_lines = lines.take_while(|line| line.starts_with(' '));
    std::iter::once(&first_line[prefix.len()..]).chain(continuation_lines).map(str::trim).collect()
}

pub fn decode_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|offset| u8::from_str_radix(&hex[offset..offset + 2], 16).unwrap()).collect()
}
