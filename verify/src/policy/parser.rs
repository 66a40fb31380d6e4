//! The parser of policy files.

use std::{collections::BTreeSet, str::FromStr};

use super::{Group, NO_QUORUM_NAME, Policy, Witness};
use crate::{
    Error, Hash, Result, VerifierKey,
    error::{ParseError, PolicyLineError},
    text,
};

const MAX_LINES: usize = 20_000;
/// The maximum number of witnesses and groups together.
const MAX_NAMES: usize = 256;

impl FromStr for Policy {
    type Err = Error;

    fn from_str(file_content: &str) -> Result<Self> {
        let mut parser = Parser::default();
        for (line, line_number) in file_content.trim_start_matches(text::BYTE_ORDER_MARK).lines().zip(1..) {
            parser.parse_line(line, line_number).map_err(|cause| ParseError::PolicyLine { line_number, cause })?;
        }
        if !parser.has_quorum_line {
            return Err(ParseError::MissingQuorum.into());
        }
        Ok(parser.policy)
    }
}

#[derive(Default)]
struct Parser {
    policy: Policy,
    has_quorum_line: bool,
    /// The names of all witnesses and groups.
    defined_names: BTreeSet<String>,
    /// The names that are members of a group. Each may be in one only, so that no witness counts twice.
    grouped_names: BTreeSet<String>,
    /// The public bytes of all log keys.
    log_keys: BTreeSet<Vec<u8>>,
}

impl Parser {
    fn parse_line(&mut self, line: &str, line_number: usize) -> Result<(), PolicyLineError> {
        if line_number > MAX_LINES {
            return Err(PolicyLineError::TooManyLines);
        }
        // A CR is rejected in comments too, because an editor would show the text after it as a line of its own.
        if line.contains('\r') {
            return Err(PolicyLineError::LoneCarriageReturn);
        }
        let words: Vec<&str> = line.split([' ', '\t']).filter(|word| !word.is_empty()).collect();
        match *words {
            [] => Ok(()),
            [first_word, ..] if first_word.starts_with('#') => self.parse_comment(&words),
            _ if words.iter().any(|word| word.contains(char::is_control)) => Err(PolicyLineError::ControlCharacter),
            ["log", vkey] | ["log", vkey, _] => self.add_log(vkey),
            ["witness", name, vkey] => self.add_witness(name, vkey, None),
            ["witness", name, vkey, url] => self.add_witness(name, vkey, Some(url)),
            ["group", name, threshold, ref members @ ..] => self.add_group(name, threshold, members),
            ["quorum", name] => self.set_quorum(name),
            _ => Err(PolicyLineError::InvalidSyntax),
        }
    }

    /// Another tool's comment may also start with `owner` or `owner-record`, so a value that does not parse is ignored.
    fn parse_comment(&mut self, words: &[&str]) -> Result<(), PolicyLineError> {
        match *words {
            ["#", "owner", vkey] if let Ok(owner) = VerifierKey::parse_vkey(vkey) => self.policy.owners.push(owner),
            ["#", "owner-record", hex] if let Some(record_id) = Hash::from_hex(hex) => {
                if self.policy.owner_record.is_some() {
                    return Err(PolicyLineError::DuplicateOwnerRecord);
                }
                self.policy.owner_record = Some(record_id);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_log(&mut self, vkey: &str) -> Result<(), PolicyLineError> {
        let key = VerifierKey::parse_vkey(vkey).map_err(PolicyLineError::InvalidKey)?;
        if key.is_cosignature_key() {
            return Err(PolicyLineError::WitnessKeyAsLog(key.label()));
        }
        let is_new = self.log_keys.insert(key.public_bytes().into());
        if !is_new {
            return Err(PolicyLineError::DuplicateLog(key.label()));
        }
        self.policy.logs.push(key);
        Ok(())
    }

    fn add_witness(&mut self, name: &str, vkey: &str, url: Option<&str>) -> Result<(), PolicyLineError> {
        let key = VerifierKey::parse_vkey(vkey).map_err(PolicyLineError::InvalidKey)?;
        if self.policy.has_witness_key(&key) {
            return Err(PolicyLineError::DuplicateWitness(key.label()));
        }
        self.define_name(name)?;
        self.policy.witnesses.push(Witness { name: name.into(), key, url: url.map(String::from) });
        Ok(())
    }

    fn add_group(&mut self, name: &str, threshold: &str, member_names: &[&str]) -> Result<(), PolicyLineError> {
        let member_count = member_names.len();
        let threshold = match threshold {
            "any" => Some(1),
            "all" => Some(member_count),
            digits => text::parse_decimal(digits).and_then(|number| number.try_into().ok()),
        };
        let threshold = threshold
            .filter(|threshold| (1..=member_count).contains(threshold))
            .ok_or(PolicyLineError::InvalidThreshold(member_count))?;
        let members: Vec<String> =
            member_names.iter().map(|member| self.get_defined_name(member)).collect::<Result<_, _>>()?;
        for member in &members {
            let is_new = self.grouped_names.insert(member.clone());
            if !is_new {
                return Err(PolicyLineError::AlreadyGrouped(member.clone()));
            }
        }
        self.define_name(name)?;
        self.policy.groups.push(Group { name: name.into(), threshold, members });
        Ok(())
    }

    fn set_quorum(&mut self, name: &str) -> Result<(), PolicyLineError> {
        if self.has_quorum_line {
            return Err(PolicyLineError::DuplicateQuorum);
        }
        self.has_quorum_line = true;
        if name != NO_QUORUM_NAME {
            self.policy.quorum = Some(self.get_defined_name(name)?);
        }
        Ok(())
    }

    fn define_name(&mut self, name: &str) -> Result<(), PolicyLineError> {
        if self.defined_names.len() == MAX_NAMES {
            return Err(PolicyLineError::TooManyNames);
        }
        if name == NO_QUORUM_NAME || self.defined_names.contains(name) {
            return Err(PolicyLineError::NameTaken(name.into()));
        }
        self.defined_names.insert(name.into());
        Ok(())
    }

    fn get_defined_name(&self, name: &str) -> Result<String, PolicyLineError> {
        self.defined_names.get(name).cloned().ok_or_else(|| PolicyLineError::UndefinedName(name.into()))
    }
}
