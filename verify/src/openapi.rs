//! OpenAPI schemas for the types that serialize as text. All other types derive their schemas.

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        ArrayBuilder, KnownFormat, ObjectBuilder, RefOr, SchemaFormat,
        schema::{Schema, Type},
    },
};

use crate::{
    Hash, Policy, Proof, SignedCheckpoint, VerifierKey, fencing::Ballot, leaf::Time, query::Query, record::Record,
};

/// The schema of a string that passes [`validate_name`](crate::leaf::validate_name). Use it as a field's
/// `#[schema(value_type = Name)]`.
#[derive(Debug)]
pub enum Name {}

fn build_string_schema(description: &str) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String).description(Some(description))
}

fn build_pattern_schema(description: &str, pattern: &str) -> ObjectBuilder {
    build_string_schema(description).pattern(Some(pattern))
}

fn build_pair_schema<T: PartialSchema>() -> ArrayBuilder {
    ArrayBuilder::new().items(T::schema()).min_items(Some(2)).max_items(Some(2))
}

/// Implements `ToSchema` for each type, under the type's own name.
macro_rules! impl_schemas {
    ($($type:ty => $schema:expr;)*) => {$(
        impl PartialSchema for $type {
            fn schema() -> RefOr<Schema> {
                $schema.into()
            }
        }

        impl ToSchema for $type {}
    )*};
}

impl_schemas! {
    Name => build_pattern_schema("A name of 1 to 64 characters.", "^[A-Za-z0-9._@-]{1,64}$");
    Hash => build_pattern_schema("A SHA-256 digest, in hex.", "^[0-9a-fA-F]{64}$");
    VerifierKey => build_pattern_schema(
        "A public key: its name, its key ID and its bytes.",
        r"^[^+]+\+[0-9a-fA-F]{8}\+[A-Za-z0-9+/=]+$",
    );
    Record => build_pattern_schema("A signed note whose text is a record.", r"^counterfoil/record/v1\n");
    Time => build_string_schema("A time, in RFC 3339.").format(Some(SchemaFormat::KnownFormat(KnownFormat::DateTime)));
    Policy => build_string_schema("A trust policy, in the C2SP tlog-policy format.");
    Proof => build_string_schema("An inclusion proof, in the C2SP tlog-proof format.");
    SignedCheckpoint => build_string_schema("A C2SP checkpoint with its signature lines.");
    Ballot => build_pair_schema::<u64>().description(Some("A ceremony attempt, as `[round, boot id]`."));
    Query => ArrayBuilder::new()
        .items(build_pair_schema::<String>())
        .description(Some("A query's filters as `[name, value]` pairs, with absolute times."));
}
