//! The page's own files, which are part of the executable.

use super::reply::{self, Response};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style/base.css",
    "style/parts.css",
    "style/views.css",
    "api.js",
    "dom.js",
    "format.js",
    "main.js",
    "token.js",
    "watch.js",
    "parts/chart.js",
    "parts/events.js",
    "parts/icons.js",
    "parts/listing.js",
    "parts/log.js",
    "parts/paging.js",
    "parts/patch.js",
    "parts/pieces.js",
    "parts/questions.js",
    "parts/timeline.js",
    "views/agent.js",
    "views/changes.js",
    "views/network.js",
    "views/overview.js",
    "views/races.js",
    "views/receipt.js",
    "views/session.js",
    "views/sessions.js",
    "views/sign-in.js",
    "views/spending.js",
    "views/steps.js",
];

pub fn find(path: &str) -> Option<Response> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix("/page/")? };
    let (name, content) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let media_type = match name.rsplit('.').next()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(reply::whole(media_type, *content))
}
