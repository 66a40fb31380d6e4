//! The text that an approver signs: the whole request, in printable ASCII. Its wording never changes.
//!
//! Each line of the agent's text has a prefix, so that it cannot be mistaken for one of the broker's: `|` starts a line
//! and `+` continues one. Every character outside printable ASCII is escaped as `\u{hex}`, which covers control
//! characters, bidirectional overrides and homoglyphs.

use counterfoil_verify::Hash;

use crate::{
    record::{SEALED_CAVEAT, Sink},
    request::{Action, Request},
    rules::Scope,
};

/// Limit on a quoted line with its prefix, so that a terminal does not wrap it onto a line without one.
const MAX_LINE_WIDTH: usize = 80;
const MAX_LINES: usize = 200;
const LINE_PREFIX: &str = "  | ";
const CONTINUATION_PREFIX: &str = "  + ";

/// A request whose prompt is too long for an approver to read.
#[derive(Debug, thiserror::Error)]
#[error(
    "the request needs approval, but its prompt has {line_count} lines and the limit is {MAX_LINES}; send it in parts"
)]
pub struct PromptTooLong {
    line_count: usize,
}

/// Returns the prompt for `request`, which has this `digest`. `scope` is `None` for a tool call.
pub fn render_prompt(request: &Request, digest: Hash, scope: Option<&Scope>) -> Result<String, PromptTooLong> {
    let mut lines = vec![format!("Request {digest}"), format!("Agent:  {}", request.agent)];
    if let Some((database, name)) = request.action.scope() {
        lines.push(format!("Scope:  {database}/{name}"));
    }
    if let Some(scope) = scope {
        lines.push(match &scope.role {
            Some(role) => format!("Role:   {}", escape_characters(role).collect::<String>()),
            None => SEALED_CAVEAT.into(),
        });
    }
    match &request.action {
        Action::Sql(sql) => {
            let may_write = scope.is_some_and(|scope| scope.writes);
            let heading = if may_write { "Run once, and commit:" } else { "Run once, read only:" };
            push_quoted_text(&mut lines, heading, &sql.statement);
            for (param, number) in sql.params.iter().zip(1..) {
                let type_name = param.type_name.as_deref().unwrap_or("type inferred by PostgreSQL");
                let heading = format!("${number}, {type_name}:");
                match &param.value {
                    Some(value) => push_quoted_text(&mut lines, &heading, value),
                    None => lines.push(format!("{heading} NULL")),
                }
            }
        }
        Action::Lease(lease) => {
            lines.push(format!("Hand the agent a password for {} seconds.", lease.seconds));
            lines.extend(Sink::LeasedCredentials.caveat().map(Into::into));
        }
        Action::Tool(tool) => {
            push_quoted_text(&mut lines, &format!("Call this tool of {} once:", tool.server), &tool.name);
            push_quoted_text(&mut lines, "With, as JSON:", tool.params.get());
            lines.extend(Sink::Proxied.caveat().map(Into::into));
        }
    }
    if let Some(reason) = &request.reason {
        push_quoted_text(&mut lines, "The agent's reason, unchecked:", reason);
    }
    if lines.len() > MAX_LINES {
        return Err(PromptTooLong { line_count: lines.len() });
    }
    Ok(lines.join("\n") + "\n")
}

/// Appends `heading`, and then the agent's `text`, escaped, wrapped and prefixed. An escape is never split.
fn push_quoted_text(lines: &mut Vec<String>, heading: &str, text: &str) {
    lines.push(heading.into());
    for input_line in text.split('\n') {
        let mut output_line = String::from(LINE_PREFIX);
        for escaped in escape_characters(input_line) {
            if output_line.len() + escaped.len() > MAX_LINE_WIDTH {
                lines.push(output_line);
                output_line = CONTINUATION_PREFIX.into();
            }
            output_line.push_str(&escaped);
        }
        lines.push(output_line);
    }
}

/// Yields the displayed form of each character of `line`.
///
/// A final space is escaped because it is invisible, and so is a backslash that would look like the start of an escape.
fn escape_characters(line: &str) -> impl Iterator<Item = String> {
    line.char_indices().map(|(offset, character)| {
        let rest = &line[offset..];
        let is_unambiguous = matches!(character, ' '..='~') && rest != " " && !rest.starts_with(r"\u{");
        if is_unambiguous { character.into() } else { character.escape_unicode().to_string() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ambiguous_characters_are_escaped() {
        let escaped: String = escape_characters("a\u{202e}\r\\n \\u{41} ").collect();
        assert_eq!(escaped, r"a\u{202e}\u{d}\n \u{5c}u{41}\u{20}");
    }

    #[test]
    fn long_lines_wrap_between_escapes() {
        let mut lines = Vec::new();
        let padding = "x".repeat(75);
        push_quoted_text(&mut lines, "Heading:", &format!("{padding}\u{e9}\nAgent:  other"));
        assert_eq!(lines, ["Heading:", &format!("  | {padding}"), r"  + \u{e9}", "  | Agent:  other"]);
    }
}
