//! Terminal output. Results go to standard output, and everything else to standard error.
//!
//! Every function except [`write_bytes`] escapes control characters, so that remote text cannot control the terminal.

use std::{
    fmt::Display,
    io::{self, Write},
};

use comfy_table::{Table, presets};
use counterfoil_verify::text::escape_unprintable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::error::{CliError, CliResult};

/// The number of spaces between the columns of a table.
const COLUMN_GAP: u16 = 2;

/// Writes `bytes` to standard output without escaping them.
pub fn write_bytes(bytes: impl AsRef<[u8]>) -> CliResult {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).map_err(map_stdout_error)?;
    stdout.flush().map_err(map_stdout_error)
}

/// Converts the error of a write to standard output.
pub fn map_stdout_error(error: io::Error) -> CliError {
    match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::BrokenPipe,
        _ => CliError::from(error).context("standard output"),
    }
}

/// Prints one line to standard output.
pub fn print_line(text: impl Display) -> CliResult {
    write_bytes(format!("{}\n", escape_unprintable(&text.to_string())))
}

/// Prints each line of `text` to standard output, with tabs expanded.
pub fn print_lines(text: &str) -> CliResult {
    text.replace('\t', "    ").lines().try_for_each(print_line)
}

/// Prints `value` as one line of JSON. The escape sequences for unprintable characters are valid in JSON.
pub fn print_json(value: &impl Serialize) -> CliResult {
    print_line(serde_json::to_string(value)?)
}

/// Prints one line to standard error. A write error is ignored, because it cannot be reported.
pub fn print_note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape_unprintable(&text.to_string()));
}

/// Prints a command's error: as JSON on standard output, or as text on standard error.
pub fn print_error(error: &CliError, is_json: bool) {
    if error.is_broken_pipe() {
        return;
    }
    if is_json {
        let _ = print_json(&error.to_json());
    } else {
        print_note(format_args!("error: {error}"));
    }
}

/// Prints left-aligned columns without borders.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> CliResult {
    write_bytes(format_table(header, rows))
}

fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for row in rows {
        // Cells are escaped before the layout, so that a newline cannot start a row and widths include the escapes.
        table.add_row(row.map(|cell| escape_unprintable(&cell).into_owned()));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table.trim_fmt() + "\n"
}

/// Formats a count and its noun: `1 receipt`, `2 receipts`, `2 entries`.
pub fn format_count(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(0);
    match noun.strip_suffix('y') {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{count} {stem}ies"),
        None => format!("{count} {noun}s"),
    }
}

/// What a progress bar counts.
pub enum ProgressUnit {
    Bytes,
    Entries,
}

/// Creates a progress bar, or a spinner if `total` is unknown. It is drawn only on a terminal, and cleared on drop.
pub fn create_progress_bar(label: &'static str, unit: ProgressUnit, total: Option<u64>) -> ProgressBar {
    let template = match (unit, total) {
        (ProgressUnit::Bytes, Some(_)) => "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left",
        (ProgressUnit::Bytes, None) => "{msg} {spinner} {bytes}",
        (ProgressUnit::Entries, Some(_)) => "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left",
        (ProgressUnit::Entries, None) => "{msg} {spinner} {human_pos}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid constants");
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_has_two_spaces_between_columns_and_no_trailing_space() {
        let rows = [["alice", "1"], ["", "22"], ["b", ""]].map(|row| row.map(String::from));
        assert_eq!(format_table(["NAME", "COUNT"], rows), "NAME   COUNT\nalice  1\n       22\nb\n");
        assert_eq!(format_table(["NAME", "COUNT"], []), "NAME  COUNT\n");
    }

    #[test]
    fn a_cell_cannot_add_a_row_or_a_control_character() {
        let table = format_table(["NAME"], [["a\nb\u{1b}[2J".to_owned()]]);
        assert_eq!(table.lines().count(), 2);
        assert!(!table.contains('\u{1b}'));
    }
}
