//! Which keys an entry is indexed under.

use counterfoil_verify::{
    Hash,
    fields::{self, Scalar, Visitor},
    leaf::{self, LeafHeader},
    receipt, shard,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::metadata;

// Path hashes are the seeds of stored keys, so these values are fixed.
const ROOT_PATH_HASH: u64 = 0;
const WRITER_PATH_HASH: u64 = 1;
const KIND_PATH_HASH: u64 = 2;

/// A 40-bit key. An *exact* key identifies single entries, and a *field* key identifies groups of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IndexKey(pub(super) u64);

impl IndexKey {
    pub(super) const HASH_BITS: u32 = 39;
    /// The entries of the [`crate::ClusterMetadata`]. It sorts first, so startup reads one page of each run.
    pub const METADATA: Self = Self(0);

    fn from_exact_hash(hash: u64) -> Self {
        Self((hash >> (64 - Self::HASH_BITS)).max(1))
    }

    fn from_path_hash(path: u64, value: &str) -> Self {
        Self(xxh3_64_with_seed(value.as_bytes(), path) >> (64 - Self::HASH_BITS) | 1 << Self::HASH_BITS)
    }

    pub fn from_id(id: &Hash) -> Self {
        Self::from_exact_hash(id.prefix_u64())
    }

    /// The entries of `kind`, which is neither searchable nor a metadata kind.
    pub fn from_other_kind(kind: &str) -> Self {
        Self::from_exact_hash(xxh3_64_with_seed(kind.as_bytes(), 0))
    }

    pub fn from_field(path: &str, value: &str) -> Self {
        Self::from_path_hash(extend_path(ROOT_PATH_HASH, path), value)
    }

    pub fn from_writer(writer: &str) -> Self {
        Self::from_path_hash(WRITER_PATH_HASH, writer)
    }

    pub fn from_kind(kind: &str) -> Self {
        Self::from_path_hash(KIND_PATH_HASH, kind)
    }

    pub fn is_exact(self) -> bool {
        self.0 >> Self::HASH_BITS == 0
    }
}

/// Hashes a path one component at a time, so that the key `"a.b"` and the key `b` inside `a` have the same hash.
#[inline]
fn extend_path(path: u64, key: &str) -> u64 {
    key.as_bytes().split(|byte| *byte == b'.').fold(path, |path, component| xxh3_64_with_seed(component, path))
}

/// Passes the key of each scalar in a body to a callback.
struct FieldKeyVisitor<F>(F);

impl<F: FnMut(IndexKey)> Visitor for FieldKeyVisitor<F> {
    type Path = u64;

    #[inline]
    fn enter_key(&mut self, path: u64, key: &str) -> u64 {
        extend_path(path, key)
    }

    #[inline]
    fn visit_scalar(&mut self, path: u64, value: &Scalar) {
        self.0(IndexKey::from_path_hash(path, &value.text));
    }
}

/// Passes each key of an entry to `on_key`. `id` is the receipt's id, if the caller has computed it already.
pub fn visit_entry_keys(header: LeafHeader, body: &[u8], id: Option<Hash>, mut on_key: impl FnMut(IndexKey)) {
    if metadata::is_metadata_kind(header.kind) {
        return on_key(IndexKey::METADATA);
    }
    if !leaf::is_searchable_kind(header.kind) {
        return on_key(IndexKey::from_other_kind(header.kind));
    }
    let Some(id) = id.or_else(|| receipt::id(body).ok()) else { return };
    on_key(IndexKey::from_id(&id));
    if shard::is_shard_kind(header.kind)
        && let Some(subject) = shard::parse_subject(body)
    {
        on_key(IndexKey::from_id(&subject));
    }
    on_key(IndexKey::from_writer(header.writer));
    on_key(IndexKey::from_kind(header.kind));
    fields::visit_fields(body, ROOT_PATH_HASH, &mut FieldKeyVisitor(on_key));
}
