//! What the crate `fuzzing` feeds with hostile bytes: each parser of ours, with what must hold of its result.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use crate::policy::Rule;
use crate::policy::place::{Access, Act, Origin, Scheme, UrlPath};
use crate::proxy::push::Updates;
use crate::proxy::websocket::pass_frames;
use crate::scrub::{Scrubber, Scrubbing};

const SECRET: &str = "s3/cr%et+\"";

/// A rule reads back as itself. The rule that is offered for a request allows it, and as a deny rule denies it.
pub fn rules(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    let Ok(uri) = text.rsplit(' ').next().unwrap_or_default().parse::<http::Uri>() else { return };
    let origin = Origin::parse(Scheme::Https, uri.authority().map_or("", |authority| authority.as_str()));
    if let (Ok(origin), Ok(path)) = (origin, UrlPath::parse(uri.path())) {
        let access = Access { method: "POST".into(), origin, path, act: Act::Write };
        assert!(
            Rule::offered_for(&access)
                .parse::<Rule>()
                .is_ok_and(|rule| rule.allows(&access) && rule.denies(&access))
        );
    }
}

/// What follows the list of a push cannot change it.
pub fn push(data: &[u8]) {
    if let Ok(Some(updates)) = Updates::parse(data) {
        assert_eq!(Updates::parse(&[data, b"PACK"].concat()).ok().flatten(), Some(updates));
    }
}

/// The secret never gets through, the length is kept, and the chunking makes no difference.
pub fn scrubbing(data: &[u8]) {
    let Some((size, data)) = data.split_first() else { return };
    let scrubber = scrubber();
    let data = data.split(|&b| b == 0).collect::<Vec<_>>().join(SECRET.as_bytes());
    let whole = scrubber.scrub_bytes(data.clone().into());
    assert!(whole.len() == data.len() && memchr::memmem::find(&whole, SECRET.as_bytes()).is_none());
    let mut stream = Scrubbing::new(scrubber);
    let mut pieces: Vec<_> =
        data.chunks(usize::from(*size) + 1).map(|piece| stream.push(piece.to_vec().into(), false)).collect();
    pieces.push(stream.push(Bytes::new(), true));
    assert_eq!(pieces.concat(), whole);
}

/// Frames that were passed on are well formed.
pub fn websocket(mut data: &[u8]) {
    let mut passed = Vec::new();
    let _ = pass_frames(&mut data, &mut passed, scrubber()).now_or_never();
    assert!(
        pass_frames(&mut &passed[..], &mut Vec::new(), scrubber())
            .now_or_never()
            .is_some_and(|again| again.is_ok())
    );
}

fn scrubber() -> Arc<Scrubber> {
    static SCRUBBER: std::sync::OnceLock<Arc<Scrubber>> = std::sync::OnceLock::new();
    SCRUBBER.get_or_init(|| Arc::new(Scrubber::new([SECRET]).unwrap_or_default())).clone()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rule_offered_for_a_path_with_a_unicode_space_allows_it() {
        super::rules("https://a.test/x\u{a0}y".as_bytes());
    }
}
