//! A blocked Bloom filter over keys that are already hashes: one cache line a probe, about 0.4% false positives.

use super::IndexKey;

const BITS_PER_KEY: u64 = 12;
const LINE_BYTES: usize = 64;
const PROBE_COUNT: u32 = 7;
/// The hash bits that select one of a line's 512 bits.
const PROBE_BITS: u32 = 9;
/// 2^64 divided by the golden ratio.
const MIX_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A filter of the exact keys in a run. Its layout and probe positions are stored.
pub struct BloomFilter(Vec<[u8; LINE_BYTES]>);

impl BloomFilter {
    pub fn with_capacity(key_count: u64) -> Self {
        Self(vec![[0; LINE_BYTES]; Self::byte_length(key_count) as usize / LINE_BYTES])
    }

    /// The stored length of a filter for `key_count` keys.
    pub fn byte_length(key_count: u64) -> u64 {
        (key_count * BITS_PER_KEY / (8 * LINE_BYTES as u64) + 1) * LINE_BYTES as u64
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.as_chunks().0.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_flattened()
    }

    /// The line of `key`, and the byte offset and bit mask of each probe within it.
    ///
    /// Lines follow key order, so a filter that is built from sorted keys is written front to back.
    fn locate_key(&self, key: IndexKey) -> (usize, impl Iterator<Item = (usize, u8)> + use<>) {
        let line = (u128::from(key.0) * self.0.len() as u128) >> IndexKey::HASH_BITS;
        let mixed = key.0.wrapping_mul(MIX_MULTIPLIER);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(MIX_MULTIPLIER);
        let bits = (0..PROBE_COUNT).map(move |probe| mixed >> (u64::BITS - PROBE_BITS * (probe + 1)));
        (line as usize, bits.map(|bit| (bit as usize / 8 % LINE_BYTES, 1 << (bit % 8))))
    }

    pub fn insert(&mut self, key: IndexKey) {
        let (line, bits) = self.locate_key(key);
        for (byte, mask) in bits {
            self.0[line][byte] |= mask;
        }
    }

    #[inline]
    pub fn may_contain(&self, key: IndexKey) -> bool {
        let (line, mut bits) = self.locate_key(key);
        bits.all(|(byte, mask)| self.0[line][byte] & mask != 0)
    }
}
