//! The web console's files, which are embedded in the binary. They hold no data, so they need no token.

use axum::{
    Router,
    http::{HeaderName, header},
    response::Redirect,
    routing::get,
};

/// Forbids inline and third-party resources. No Trusted Types policy is allowed, so no string can become markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Expands file names to pairs of URL path and content.
macro_rules! embed_files {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),*]
    };
}

const INDEX_PAGE: &str = include_str!("../../console/index.html");
const FILES: &[(&str, &str)] = embed_files![
    "api.js",
    "approver.js",
    "broker.js",
    "dom.js",
    "download.js",
    "format.js",
    "icon.svg",
    "json.js",
    "main.js",
    "pages/approval.js",
    "pages/approvals.js",
    "pages/case.js",
    "pages/cases.js",
    "pages/cluster.js",
    "pages/receipt.js",
    "pages/search.js",
    "pages/shards.js",
    "pages/sign-in.js",
    "proof.js",
    "query.js",
    "router.js",
    "session.js",
    "styles/base.css",
    "styles/layout.css",
    "styles/views.css",
    "views/case-status.js",
    "views/components.js",
    "views/content.js",
    "views/coverage.js",
    "views/header.js",
    "views/merkle-path.js",
    "views/receipt-list.js",
    "views/signer.js",
    "views/states.js",
    "views/timeline.js",
];

fn build_headers(path: &str) -> [(HeaderName, &'static str); 5] {
    let content_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // Revalidation keeps a browser from mixing old modules with new ones after an upgrade.
        (header::CACHE_CONTROL, "no-cache"),
    ]
}

/// Returns the routes of the console's page and files.
pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The redirects are relative, so that they also work under a reverse proxy's path prefix.
    let mut router = Router::new()
        .route("/console", get(async || Redirect::to("./")))
        .route("/console/", get(async || Redirect::to("../")));
    for (path, content) in FILES.iter().copied().chain([("/", INDEX_PAGE)]) {
        router = router.route(path, get(async move || (build_headers(path), content)));
    }
    router
}
