//! The command line's receipt reader. It must return the same receipts however the input is split into reads. The first
//! byte is the offset of the split.
#![no_main]
#![allow(dead_code, reason = "the target uses only `ReceiptReader`")]

#[path = "../../cli/src/input.rs"]
mod input;

use std::io::{Cursor, Read};

use counterfoil_fuzz::{corpus::write_seeds, samples::RECEIPTS};

/// Stubs of the two modules that `input` uses. The real ones would pull in the whole server.
mod error {
    use std::fmt::Display;

    pub struct CliError;
    pub type CliResult<T = ()> = Result<T, CliError>;

    impl CliError {
        pub fn usage(_: impl Display) -> Self {
            Self
        }

        pub fn context(self, _: impl Display) -> Self {
            self
        }
    }

    pub trait Context<T> {
        fn context(self, subject: impl Display) -> CliResult<T>;
    }

    impl<T> Context<T> for std::io::Result<T> {
        fn context(self, _: impl Display) -> CliResult<T> {
            self.map_err(CliError::usage)
        }
    }
}

mod files {
    pub use std::convert::identity as decode_to_utf8;

    pub fn open_input(_: &std::path::Path) -> crate::error::CliResult<std::io::Empty> {
        Err(crate::error::CliError)
    }
}

fn read_all_receipts(source: impl Read + 'static) -> Option<Vec<Vec<u8>>> {
    let mut reader = input::ReceiptReader::new("-".as_ref(), source, "receipt").ok()?;
    let mut receipts = Vec::new();
    while reader.read_receipts(&mut |_, json| receipts.push(json.to_vec())).ok()? {}
    Some(receipts)
}

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| fuzz_split_input(data));

fn fuzz_split_input(data: &[u8]) {
    let Some((split_byte, text)) = data.split_first() else { return };
    let split_offset = usize::from(*split_byte).max(1).min(text.len());
    let (prefix, suffix) = text.split_at(split_offset);
    let split_source = Cursor::new(prefix.to_vec()).chain(Cursor::new(suffix.to_vec()));
    assert_eq!(read_all_receipts(Cursor::new(text.to_vec())), read_all_receipts(split_source));
}

fn seed_corpus() {
    write_seeds("input", [format!("9{RECEIPTS}"), "\t\u{feff}[{\"a\": \"}\\\"\"},\r\n{}]\u{1e}{\"b\":{}}".into()]);
}
