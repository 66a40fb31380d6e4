//! The parts of the OpenAPI document that belong to no single route.

use bytes::Bytes;
use counterfoil_api::{BatchItem, ExportFormat, MatchedReceipt, ProblemDocument, SignerMessage, SortOrder};
use counterfoil_shard::signer::SignPayload;
use counterfoil_verify::{Hash, openapi::Name, shard::Custody};
use utoipa::{
    OpenApi, ToSchema,
    openapi::{
        self, Components, ContentBuilder, Paths, Ref, RefOr, Response, ResponseBuilder, Schema,
        schema::{AdditionalProperties, Object, SchemaType, Type},
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::parameters::Heads;
use crate::media_type;

/// The document to which the routes are added. utoipa collects the schemas of bodies, so only the others are listed.
#[derive(OpenApi)]
#[openapi(
    info(title = "Counterfoil"),
    security(("token" = [])),
    components(schemas(ProblemDocument, MatchedReceipt, Hash, Name, Heads, SortOrder, ExportFormat)),
)]
pub struct BaseDocument;

/// Adds what all operations share to `document`, and renders it as JSON.
pub fn render_document(mut document: openapi::OpenApi) -> Bytes {
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    for schema_name in [BatchItem::name(), SignerMessage::name(), SignPayload::name(), Custody::name()] {
        close_enum_variants(components, &schema_name);
    }
    add_error_responses(&mut document.paths);
    let json = document.to_json().expect("an OpenAPI document serializes as JSON");
    // OpenAPI has no syntax for a parameter that spans several path segments.
    json.replace("{*path}", "{path}").into()
}

/// Forbids unknown properties in each variant of an externally tagged enum, and in a struct variant's fields. serde
/// rejects them, but utoipa's schema allows them.
fn close_enum_variants(components: &mut Components, schema_name: &str) {
    let Some(RefOr::T(Schema::OneOf(variants))) = components.schemas.get_mut(schema_name) else { return };
    for variant in variants.items.iter_mut().filter_map(as_inline_object) {
        variant.max_properties = Some(1);
        variant.additional_properties = Some(AdditionalProperties::FreeForm(false).into());
        for fields in variant.properties.values_mut().filter_map(as_inline_object) {
            fields.additional_properties = Some(AdditionalProperties::FreeForm(false).into());
        }
    }
}

fn as_inline_object(schema: &mut RefOr<Schema>) -> Option<&mut Object> {
    match schema {
        RefOr::T(Schema::Object(object)) if object.schema_type == SchemaType::Type(Type::Object) => Some(object),
        _ => None,
    }
}

fn add_error_responses(paths: &mut Paths) {
    let content = ContentBuilder::new().schema(Some(Ref::from_schema_name(ProblemDocument::name()))).build();
    let problem = ResponseBuilder::new().description("An error").content(media_type::PROBLEM_JSON, content).build();
    for path in paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.post, &mut path.delete].into_iter().flatten() {
            let responses = &mut operation.responses.responses;
            responses.insert("default".into(), problem.clone().into());
            // hyper sends these before routing, so they have no problem document.
            responses.insert("414".into(), Response::new("The URL is too long").into());
            responses.insert("431".into(), Response::new("The headers are too large").into());
        }
    }
}
