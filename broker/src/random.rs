//! Random identifiers and passwords.

/// Returns `BYTE_COUNT` cryptographically secure random bytes, in lowercase hex.
pub fn generate_random_hex<const BYTE_COUNT: usize>() -> String {
    const_hex::encode(rand::random::<[u8; BYTE_COUNT]>())
}
