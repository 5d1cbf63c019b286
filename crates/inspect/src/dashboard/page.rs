//! The page's files, which are embedded in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$((concat!("/", $name), include_str!(concat!("../../web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed!(
    "index.html",
    "style.css",
    "main.js",
    "address.js",
    "charts.js",
    "compared.js",
    "completion.js",
    "curve.js",
    "curves.js",
    "dom.js",
    "format.js",
    "kinds.js",
    "memory.js",
    "rollouts.js",
    "server.js",
    "settings.js",
    "timeline.js",
    "vendor/uPlot.iife.min.js",
    "vendor/uPlot.min.css",
);

pub(super) fn add_files<S: Clone + Send + Sync + 'static>(mut router: Router<S>) -> Router<S> {
    for &(path, text) in FILES {
        let kind = path.rsplit('.').next().unwrap_or_default().replace("js", "javascript");
        let headers = [(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))];
        let respond = move || std::future::ready((headers.clone(), text));
        router = router.route(path.trim_end_matches("index.html"), get(respond));
    }
    router
}
