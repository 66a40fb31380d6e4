//! The text that a broker signs in a ticket, as release 0.1.0 builds it.

use super::format_signed_text;
use crate::golden::{assert_lines, create_hash, read_data};

#[test]
fn brokers_sign_the_released_ticket_text() {
    let capability = read_data("capability.tlog-proof").parse().unwrap();
    let refs = [create_hash(1), create_hash(2)];
    let texts = [false, true].map(|is_approved| format_signed_text(&capability, &refs, is_approved));
    assert_lines("ticket-texts.txt", &texts);
}
