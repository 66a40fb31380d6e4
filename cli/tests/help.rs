//! Scripts depend on every released command and flag.

use std::process::Command;

/// One line for each command of version 0.1.0: the command, a colon, and its flags.
const RELEASED_COMMANDS: &str = include_str!("commands-0.1.0.txt");

/// Returns the flags that the help of `command` defines. Those that a description only mentions are excluded.
fn list_flags(command: &str) -> Vec<String> {
    let subcommands = command.split(' ').skip(1);
    let output =
        Command::new(env!("CARGO_BIN_EXE_counterfoil")).env_clear().args(subcommands).arg("-h").output().unwrap();
    assert!(output.status.success(), "`{command} -h` failed: {}", String::from_utf8_lossy(&output.stderr));
    let help = String::from_utf8(output.stdout).unwrap();
    assert!(help.contains(&format!("Usage: {command} ")), "`{command} -h` printed another command's help:\n{help}");
    help.lines()
        .filter(|line| line.starts_with("  -") || line.starts_with("      --"))
        .flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')))
        .map(|flag| flag.trim_end_matches(',').to_owned())
        .collect()
}

#[test]
fn every_released_command_and_flag_exists() {
    for line in RELEASED_COMMANDS.lines() {
        let (command, released_flags) = line.split_once(": ").unwrap();
        let flags = list_flags(command);
        for released_flag in released_flags.split(' ') {
            assert!(flags.iter().any(|flag| flag == released_flag), "`{command}` has no flag {released_flag}");
        }
    }
}
