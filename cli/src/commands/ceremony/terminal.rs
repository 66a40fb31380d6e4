//! A ceremony's prompts and progress on the terminal.

use std::io::{self, BufRead};

use counterfoil_api::{ReadBack, ShardStatus};
use counterfoil_client::owner::{CeremonyEvent, CeremonyParticipants, ReadBackPrompt};
use counterfoil_shard::ceremony::CEREMONY_STEPS;
use counterfoil_verify::shard::{Epoch, EpochNumber, FencingToken};
use itertools::Itertools;

use crate::{describe::describe_epoch, output, settings::Settings};

/// The number of steps that are complete once a record has been proposed.
pub const PROPOSAL_STEP_COUNT: usize = 3;

/// Participants who read standard error and type on standard input.
pub struct TerminalParticipants<'a> {
    pub settings: &'a Settings,
    /// Set by `--yes`.
    pub skips_prompts: bool,
}

impl TerminalParticipants<'_> {
    /// Prints the steps that led to a planned epoch, and what its record would do.
    pub fn print_plan(&self, epoch: &Epoch) {
        self.print_steps(0, epoch.evidence.iter().take(PROPOSAL_STEP_COUNT));
        for condition in &epoch.unchecked {
            self.settings.print_progress(format_args!("[ ] NOT CHECKED, that {condition}"));
        }
        self.settings.print_progress(format_args!("The record would {}.", describe_epoch(epoch)));
    }

    /// Prints one completed step for each item of `evidence`, starting with the step at `first_index`.
    fn print_steps<'a>(&self, first_index: usize, evidence: impl IntoIterator<Item = &'a String>) {
        let steps = CEREMONY_STEPS.iter().enumerate().skip(first_index);
        for ((index, (name, _)), evidence) in steps.zip(evidence) {
            self.settings.print_progress(format_args!("[x] {}. {name}: {evidence}", index + 1));
        }
    }
}

impl CeremonyParticipants for TerminalParticipants<'_> {
    fn read_back(&mut self, prompt: ReadBackPrompt<'_>) -> io::Result<ReadBack> {
        let instruction = match prompt {
            ReadBackPrompt::Current(ShardStatus { shard, epoch, token, since, .. }) => {
                self.settings.print_progress(format_args!(
                    "Coordinator, read aloud: the shard {shard} is at epoch {epoch} and token {token}, since {since}."
                ));
                "Witness, type the epoch and token that you heard"
            }
            ReadBackPrompt::Planned(planned) => {
                self.print_plan(planned);
                self.settings.print_progress(format_args!(
                    "Coordinator, read aloud: the new epoch is {}, and the new token {}.",
                    planned.epoch, planned.token
                ));
                "Witness, type them to sign"
            }
        };
        if self.skips_prompts { Ok(prompt.to_expected()) } else { prompt_for_read_back(instruction) }
    }

    fn report_progress(&mut self, event: CeremonyEvent<'_>) {
        match event {
            CeremonyEvent::Resumed => self.settings.print_progress(
                "A ceremony with this reason has bumped the epoch already. A new one needs another reason.",
            ),
            CeremonyEvent::OtherRecordAdopted => self.settings.print_progress(
                "Another attempt at this epoch may already have had a majority, so its record was finished instead.",
            ),
            CeremonyEvent::StepsCompleted { first_index, evidence } => self.print_steps(first_index, evidence),
        }
    }
}

/// Reads lines from standard input until one contains an epoch and a token.
fn prompt_for_read_back(instruction: &str) -> io::Result<ReadBack> {
    output::print_note(format_args!("{instruction}, as two numbers:"));
    for line in io::stdin().lock().lines() {
        match parse_read_back(&line?) {
            Some(read_back) => return Ok(read_back),
            None => output::print_note("That is not an epoch and a token, such as `3 7`. Type them again:"),
        }
    }
    let message = "standard input ended before an epoch and a token; add --yes to skip the prompts";
    Err(io::Error::new(io::ErrorKind::UnexpectedEof, message))
}

/// Parses a line that contains exactly two numbers, with any text around them.
fn parse_read_back(line: &str) -> Option<ReadBack> {
    let numbers = line.split(|character: char| !character.is_ascii_digit()).flat_map(str::parse);
    let (epoch, token) = numbers.collect_tuple()?;
    Some(ReadBack { epoch: EpochNumber(epoch), token: FencingToken(token) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_back_has_exactly_two_numbers() {
        let expected = ReadBack { epoch: EpochNumber(3), token: FencingToken(7) };
        assert_eq!(parse_read_back("epoch 3, token 7"), Some(expected));
        assert_eq!(parse_read_back("3"), None);
        assert_eq!(parse_read_back("3 7 9"), None);
    }
}
