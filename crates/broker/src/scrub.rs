//! Takes secrets out of what a server sent, in the forms in which servers echo things. A secret is
//! overwritten and not removed, so lengths and framing stay valid.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;

/// Anything shorter would turn up by chance in large downloads, and corrupt them.
const SHORTEST_SECRET: usize = 6;
/// Letters only, so that base64, JSON and URLs stay well formed.
const FILLER: &[u8] = b"REDACTED";
/// The fast search looks for this many bytes of each form's start.
const NEEDLE_BYTES: usize = 4;
/// Where the data ends within a secret, this much of it is taken for the secret.
const CUT_SECRET_BYTES: usize = 8;

#[derive(Default)]
pub(crate) struct Scrubber {
    forms: Vec<Form>,
    needles: Option<AhoCorasick>,
}

pub fn check_secret_length(name: &str, value: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        value.len() >= SHORTEST_SECRET,
        "the secret {name} is too short to be scrubbed: it needs {SHORTEST_SECRET} bytes"
    );
    Ok(())
}

/// One way of writing a secret: for each of its characters, the spellings that it may have.
struct Form(Vec<Vec<Vec<u8>>>);

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Found {
    Nothing,
    Whole(usize),
    /// The data ends before it is clear.
    Start,
}

impl Scrubber {
    pub(crate) fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let forms: Vec<_> =
            secrets.into_iter().filter(|secret| secret.len() >= SHORTEST_SECRET).flat_map(forms).collect();
        let mut needles: Vec<_> = forms.iter().flat_map(Form::needles).collect();
        needles.sort();
        needles.dedup();
        let build = || AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(&needles);
        Ok(Self { needles: (!forms.is_empty()).then(build).transpose()?, forms })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }

    /// For data that is complete.
    pub(crate) fn scrub_bytes(&self, bytes: Bytes) -> Bytes {
        self.scrub_until_unclear(bytes, true).0
    }

    pub(crate) fn scrub(&self, text: &mut String) {
        if !self.is_empty() {
            *text = String::from_utf8_lossy(&self.scrub_bytes(std::mem::take(text).into())).into_owned();
        }
    }

    /// Returns what is safe to pass on, and the rest, which may be the start of a secret.
    fn scrub_until_unclear(&self, mut bytes: Bytes, is_last: bool) -> (Bytes, Bytes) {
        let Some(needles) = &self.needles else { return (bytes, Bytes::new()) };
        let (mut at, mut secrets) = (0, Vec::new());
        let tail = bytes.len().saturating_sub(NEEDLE_BYTES - 1);
        while at < bytes.len() {
            at = needles.find(Input::new(&bytes).range(at..)).map_or(at.max(tail), |needle| needle.start());
            let rest = &bytes[at..];
            let settle = |found| match found {
                Found::Start if is_last && rest.len() >= CUT_SECRET_BYTES => Found::Whole(rest.len()),
                Found::Start if is_last => Found::Nothing,
                found => found,
            };
            match self.forms.iter().map(|form| settle(form.find_at(rest, is_last))).max() {
                Some(Found::Start) => break,
                Some(Found::Whole(length)) => {
                    secrets.push(at..at + length);
                    at += length;
                }
                _ => at += 1,
            }
        }
        let unclear = bytes.split_off(at);
        if !secrets.is_empty() {
            let mut copy = bytes.to_vec();
            for secret in secrets {
                copy[secret].iter_mut().zip(FILLER.iter().cycle()).for_each(|(byte, filler)| *byte = *filler);
            }
            bytes = copy.into();
        }
        (bytes, unclear)
    }
}

/// Scrubs a stream. It holds back only bytes that could be the start of a secret.
pub(crate) struct Scrubbing {
    scrubber: Arc<Scrubber>,
    held: Bytes,
}

impl Scrubbing {
    pub(crate) fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, held: Bytes::new() }
    }

    pub(crate) fn push(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        let joined = if self.held.is_empty() { piece } else { [&self.held[..], &piece].concat().into() };
        let (clear, unclear) = self.scrubber.scrub_until_unclear(joined, is_last);
        // A copy, so that a few bytes do not keep a whole buffer alive.
        self.held = Bytes::copy_from_slice(&unclear);
        clear
    }
}

impl Form {
    fn needles(&self) -> Vec<Vec<u8>> {
        let longer = |starts: Vec<Vec<u8>>, spellings: &Vec<Vec<u8>>| {
            let joined = starts
                .iter()
                .flat_map(|start| spellings.iter().map(move |spelling| [&start[..], spelling].concat()));
            let mut starts: Vec<_> =
                joined.map(|start| start[..start.len().min(NEEDLE_BYTES)].to_vec()).collect();
            starts.sort();
            starts.dedup();
            starts
        };
        self.0.iter().take(NEEDLE_BYTES).fold(vec![Vec::new()], longer)
    }

    fn find_at(&self, data: &[u8], is_last: bool) -> Found {
        if !self.0[0].iter().any(|spelling| spelling.first() == data.first()) {
            return Found::Nothing;
        }
        // Spellings can be prefixes of each other, as `%` is of `%25`, so several readings may be alive.
        let (mut ends, mut next, mut is_cut) = (vec![0], Vec::new(), false);
        for spellings in &self.0 {
            for (end, spelling) in
                ends.drain(..).flat_map(|end| spellings.iter().map(move |spelling| (end, spelling)))
            {
                if data[end..].starts_with(spelling) && !next.contains(&(end + spelling.len())) {
                    next.push(end + spelling.len());
                }
                is_cut |= data.len() - end < spelling.len() && spelling.starts_with(&data[end..]);
            }
            std::mem::swap(&mut ends, &mut next);
            if ends.is_empty() {
                break;
            }
        }
        match ends.into_iter().max() {
            Some(length) if is_last || !is_cut => Found::Whole(length),
            _ if is_cut => Found::Start,
            _ => Found::Nothing,
        }
    }
}

fn forms(secret: &str) -> Vec<Form> {
    let each_byte =
        |spell: fn(u8) -> String| Form(secret.bytes().map(|byte| in_both_cases(&spell(byte))).collect());
    let mut forms = vec![
        Form(secret.chars().map(spellings).collect()),
        each_byte(|byte| format!("{byte:02x}")),
        each_byte(|byte| format!("%{byte:02x}")),
        Form(secret.chars().map(|c| in_both_cases(&json_escape(c))).collect()),
    ];
    // Base64 writes three bytes at a time, so what comes before a secret decides how it looks.
    for before in 0..3 {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..before], secret.as_bytes()].concat());
        let own = &encoded[(before * 4).div_ceil(3)..(before + secret.len()) * 4 / 3];
        forms.push(Form(
            own.chars().enumerate().map(|(place, c)| base64_spellings(c, place >= NEEDLE_BYTES)).collect(),
        ));
    }
    forms
}

/// Encoders agree on leaving letters and digits alone, and on little else.
fn spellings(c: char) -> Vec<Vec<u8>> {
    let mut all = vec![c.to_string().into_bytes()];
    if c.is_ascii_alphanumeric() {
        return all;
    }
    let percent =
        |sign: &str| c.to_string().bytes().map(|byte| format!("{sign}{byte:02x}")).collect::<String>();
    let code = c as u32;
    for escape in
        [percent("%"), percent("%25"), json_escape(c), format!("&#x{code:x};"), format!("&#{code};")]
    {
        all.extend(in_both_cases(&escape));
    }
    let others: &[&str] = match c {
        ' ' => &["+"],
        '/' => &["\\/"],
        '\\' => &["\\\\"],
        '\n' => &["\\n", "\r\n"],
        '\'' => &["\\'", "&apos;", "&#039;"],
        '"' => &["\\\"", "&quot;"],
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        _ => &[],
    };
    all.extend(others.iter().map(|other| other.as_bytes().to_vec()));
    all
}

fn base64_spellings(c: char, may_start_line: bool) -> Vec<Vec<u8>> {
    let mut all = spellings(c);
    all.extend(
        [('+', b"-"), ('/', b"_")]
            .iter()
            .filter(|(usual, _)| *usual == c)
            .map(|(_, for_urls)| for_urls.to_vec()),
    );
    if may_start_line {
        all.extend(["\n", "\r\n", "\\n"].map(|line_end| format!("{line_end}{c}").into_bytes()));
    }
    all
}

fn json_escape(c: char) -> String {
    c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

/// With its hex digits in lower case, and in upper case.
fn in_both_cases(escape: &str) -> Vec<Vec<u8>> {
    let upper =
        escape.bytes().map(|b| if b.is_ascii_hexdigit() { b.to_ascii_uppercase() } else { b }).collect();
    let mut both = vec![escape.as_bytes().to_vec(), upper];
    both.dedup();
    both
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    use super::*;

    const SECRETS: [&str; 3] =
        ["sk-live_9/Zq+\"x\\y%25&é>?~~~Tail=", "hunter2", "ghp_0123456789abcdefABCDEF0123456789abcd"];

    fn echoes(secret: &str) -> Vec<String> {
        let percent = utf8_percent_encode(secret, NON_ALPHANUMERIC).to_string();
        let json = serde_json::to_string(secret).unwrap().trim_matches('"').to_owned();
        vec![
            secret.into(),
            percent.replace("%2D", "-").replace("%2F", "/").replace("%2B", "%2b"),
            percent.replace('%', "%25"),
            percent,
            secret.bytes().map(|byte| format!("%{byte:02X}")).collect(),
            secret.bytes().map(|byte| format!("{byte:02x}")).collect(),
            secret.chars().map(|c| format!("\\u{:04X}", c as u32)).collect(),
            json.replace('/', "\\/").replace('é', "\\u00e9").replace('&', "\\u0026"),
            json,
            secret.replace('&', "&amp;").replace('"', "&quot;").replace('>', "&gt;"),
        ]
    }

    fn filler(length: usize) -> String {
        FILLER.iter().cycle().take(length).map(|&b| char::from(b)).collect()
    }

    #[test]
    fn every_echo_is_overwritten_under_any_chunking() {
        let scrubber = Arc::new(Scrubber::new(SECRETS).unwrap());
        let all: Vec<_> = SECRETS.into_iter().flat_map(echoes).collect();
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let (mut sent, mut expected) = (String::new(), String::new());
            for _ in 0..random.usize(1..4) {
                let echo = &all[random.usize(..all.len())];
                // Near misses must come through untouched.
                let noise = ["", " ", "sk-live ", "hunter ", "%6 ", "\\u00 ", "\n\n"][random.usize(..7)];
                sent += &format!("{echo}{noise}");
                expected += &format!("{}{noise}", filler(echo.len()));
            }
            let (mut stream, mut received, mut rest) =
                (Scrubbing::new(scrubber.clone()), Vec::new(), Bytes::from(sent.clone()));
            let longest = random.usize(1..60);
            while !rest.is_empty() {
                received.extend(stream.push(rest.split_to(random.usize(0..=longest).min(rest.len())), false));
            }
            received.extend(stream.push(Bytes::new(), true));
            assert_eq!(String::from_utf8_lossy(&received), expected, "{sent}");
        }
    }

    #[test]
    fn base64_is_scrubbed_at_every_alignment_and_still_decodes() {
        let scrubber = Scrubber::new(SECRETS).unwrap();
        for (secret, before, engine) in SECRETS.iter().flat_map(|secret| {
            (0..6).flat_map(move |n| [BASE64_STANDARD, BASE64_URL_SAFE].map(|engine| (secret, n, engine)))
        }) {
            let mut text = engine.encode(format!("{}{secret} and more", ":".repeat(before)));
            text.insert(14, '\n');
            let wrapped = scrubber.scrub_bytes(text.clone().into());
            assert!(wrapped.windows(6).any(|window| window == b"REDACT"), "{text}");
            text.remove(14);
            scrubber.scrub(&mut text);
            let decoded = engine.decode(text).unwrap();
            assert!(
                decoded.ends_with(b"and more")
                    && !secret.as_bytes().windows(3).any(|part| decoded.windows(3).any(|seen| seen == part))
            );
        }
    }

    #[test]
    fn an_event_is_not_held_back_and_a_cut_secret_is_not_let_through() {
        let mut stream = Scrubbing::new(Arc::new(Scrubber::new(SECRETS).unwrap()));
        assert_eq!(stream.push("data: hunt\n\n".into(), false), "data: hunt\n\n");
        assert_eq!(stream.push("key ghp_0123456789".into(), false), "key ");
        assert_eq!(stream.push(Bytes::new(), true), filler(14));
    }
}
