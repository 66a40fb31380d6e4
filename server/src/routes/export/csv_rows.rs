//! CSV rows that are safe to open in a spreadsheet.

use counterfoil_log::search::Hit;
use counterfoil_verify::{fields, text};

use crate::problem::Problem;

const PLACEMENT_COLUMNS: [&str; 6] = ["id", "origin", "index", "time", "writer", "kind"];
/// The characters with which a formula can start, and their full-width forms.
const FORMULA_PREFIXES: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// A writer is created for each row, so its buffer is smaller than the default.
const WRITER_BUFFER_BYTES: usize = 1024;

/// Appends the header row for the paths in `columns` to `output`.
pub fn write_header(output: &mut Vec<u8>, columns: &[String]) -> Result<(), Problem> {
    let receipt_column = columns.is_empty().then_some("receipt");
    let names = PLACEMENT_COLUMNS.into_iter().chain(receipt_column).chain(columns.iter().map(String::as_str));
    write_record(output, names.map(escape_cell))
}

/// Appends the row of `hit` to `output`: its placement, then its values at `columns` or else the whole receipt.
pub fn write_row(output: &mut Vec<u8>, hit: &Hit, columns: &[String]) -> Result<(), Problem> {
    let entry = &hit.matched_entry;
    let header = entry.header();
    let placement_cells = [
        hit.id.to_string(),
        entry.feed.origin().to_string(),
        entry.index.to_string(),
        header.time.to_string(),
        escape_cell(header.writer),
        header.kind.into(),
    ];
    let receipt_cell = columns.is_empty().then(|| format_receipt_cell(entry.body()));
    let value_cells = columns.iter().map(|path| format_value_cell(entry.body(), path));
    write_record(output, placement_cells.into_iter().chain(receipt_cell).chain(value_cells))
}

/// Quotes every cell, so that a spreadsheet that is set to another delimiter cannot split one.
fn write_record(output: &mut Vec<u8>, cells: impl IntoIterator<Item = String>) -> Result<(), Problem> {
    let mut writer = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::Always)
        .buffer_capacity(WRITER_BUFFER_BYTES)
        .from_writer(output);
    writer.write_record(cells).map_err(Problem::invalid)
}

fn format_receipt_cell(body: &[u8]) -> String {
    let single_line: String = String::from_utf8_lossy(body).split(['\n', '\r', '\t']).map(str::trim_ascii).collect();
    escape_cell(&single_line)
}

fn format_value_cell(body: &[u8], path: &str) -> String {
    match fields::get_values_at_path(body, path).as_slice() {
        // A number is not escaped, so that a negative one stays numeric.
        [value] if value.is_number => value.text.to_string(),
        values => {
            let texts: Vec<_> = values.iter().map(|value| &*value.text).collect();
            escape_cell(&texts.join(", "))
        }
    }
}

/// Escapes unprintable characters, and prefixes an apostrophe if a spreadsheet would evaluate `cell` as a formula.
fn escape_cell(cell: &str) -> String {
    let prefix = if cell.trim_start().starts_with(FORMULA_PREFIXES) { "'" } else { "" };
    format!("{prefix}{}", text::escape_unprintable(cell))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_escaped_and_numbers_are_not() {
        let body = br#"{"formula": " =1+1", "number": -5, "list": [-5, 6]}"#;
        assert_eq!(format_value_cell(body, "formula"), "' =1+1");
        assert_eq!(format_value_cell(body, "number"), "-5");
        assert_eq!(format_value_cell(body, "list"), "'-5, 6");
    }
}
