//! The syntax of the names of brokers, agents, databases, scopes, MCP servers and shareholders.

const MAX_NAME_LENGTH: usize = 63;

/// A name that [`validate_name`] rejects.
#[derive(Debug, thiserror::Error)]
#[error("the name {name:?} must be 1 to {MAX_NAME_LENGTH} letters, digits, dots, dashes or underscores")]
pub struct InvalidName {
    pub name: String,
}

/// Checks that `name` needs no escaping in a rule's pattern, a log query or an approval prompt.
pub fn validate_name(name: &str) -> Result<(), InvalidName> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if !(1..=MAX_NAME_LENGTH).contains(&name.len()) || !name.bytes().all(is_allowed) {
        return Err(InvalidName { name: name.into() });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_short_and_have_no_special_characters() {
        assert!(validate_name("agent-7_a.B").is_ok());
        assert!(validate_name(&"a".repeat(63)).is_ok());
        for name in ["", "a b", "a/b", "a*", "a\n", "caf\u{e9}", &"a".repeat(64)] {
            assert!(validate_name(name).is_err(), "{name:?}");
        }
    }
}
