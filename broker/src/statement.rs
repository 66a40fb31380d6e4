//! A statement's first keyword. Checking it gives early and clear denials; PostgreSQL's grants protect the data.

/// These would end the broker's transaction, or have no effect in a session that is reset after one statement.
const CONTROL_VERBS: [&str; 19] = [
    "ABORT",
    "BEGIN",
    "CLOSE",
    "COMMIT",
    "DEALLOCATE",
    "DECLARE",
    "DISCARD",
    "END",
    "EXECUTE",
    "FETCH",
    "LISTEN",
    "MOVE",
    "PREPARE",
    "RELEASE",
    "RESET",
    "ROLLBACK",
    "SAVEPOINT",
    "SET",
    "START",
];

/// Why the broker does not run a statement.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StatementError {
    #[error("the statement must start with a keyword, such as SELECT")]
    NoVerb,
    #[error("COPY is not supported; use SELECT or INSERT")]
    Copy,
    #[error("{verb} controls a transaction or a session; send one statement, which gets a transaction of its own")]
    ControlVerb { verb: String },
}

/// Checks that `statement` starts with a keyword that the broker supports.
pub fn validate_statement(statement: &str) -> Result<(), StatementError> {
    let verb = parse_verb(statement).to_ascii_uppercase();
    match verb.as_str() {
        "" => Err(StatementError::NoVerb),
        "COPY" => Err(StatementError::Copy),
        keyword if CONTROL_VERBS.contains(&keyword) => Err(StatementError::ControlVerb { verb }),
        _ => Ok(()),
    }
}

/// Returns the first word after any comments and opening parentheses. It is empty if another character comes first.
pub fn parse_verb(statement: &str) -> &str {
    let mut rest = statement;
    loop {
        rest = rest.trim_start_matches(|character: char| character.is_ascii_whitespace() || character == '(');
        if rest.starts_with("--") {
            rest = rest.split_once(['\n', '\r']).map_or("", |(_, next_line)| next_line);
        } else if rest.starts_with("/*") {
            rest = skip_block_comment(rest);
        } else {
            return rest.split(|character: char| !character.is_ascii_alphabetic()).next().unwrap_or_default();
        }
    }
}

/// Returns what follows the block comment at the start of `text`. PostgreSQL's block comments nest.
fn skip_block_comment(text: &str) -> &str {
    let mut depth = 0_usize;
    let mut offset = 0;
    while let Some(pair) = text.as_bytes().get(offset..offset + 2) {
        match pair {
            b"/*" => depth += 1,
            b"*/" if depth == 1 => return &text[offset + 2..],
            b"*/" => depth -= 1,
            _ => {
                offset += 1;
                continue;
            }
        }
        offset += 2;
    }
    ""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verb_follows_comments_and_parentheses() {
        let cases = [
            ("select 1", "select"),
            (" ((SELECT(1)))", "SELECT"),
            ("-- note\r commit", "commit"),
            ("/* /* \u{e9} */ commit */ table a", "table"),
            ("/*/ commit", ""),
            ("; commit", ""),
        ];
        for (statement, expected) in cases {
            assert_eq!(parse_verb(statement), expected, "{statement}");
        }
    }

    #[test]
    fn unsupported_statements_are_rejected() {
        assert_eq!(validate_statement("Commit"), Err(StatementError::ControlVerb { verb: "COMMIT".into() }));
        assert_eq!(validate_statement("copy a FROM STDIN"), Err(StatementError::Copy));
        assert_eq!(validate_statement("-- only a comment"), Err(StatementError::NoVerb));
        assert_eq!(validate_statement("INSERT INTO a VALUES (1)"), Ok(()));
    }
}
