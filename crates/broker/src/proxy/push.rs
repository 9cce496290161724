//! A git push, judged by the ref updates that open it.

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::BodyExt;

use super::{body, denied};
use crate::Denial;
use crate::policy::SecretSettings;
use crate::policy::place::{Access, Act};
use crate::policy::rule::matches_pattern;
use crate::upstream::{Body, whole_body};

/// Room for thousands of refs.
pub(super) const UPDATES_BYTES: usize = 1 << 20;
const REFS_LOGGED: usize = 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Updates {
    /// Each ref, and whether it is deleted.
    refs: Vec<(String, bool)>,
    /// The client wants its report inside a side band.
    has_side_band: bool,
}

/// By anything that a server might go by.
pub(super) fn is_push(access: &Access, headers: &HeaderMap) -> bool {
    let mentions =
        |text: &[u8]| memchr::memmem::find(&text.to_ascii_lowercase(), b"git-receive-pack").is_some();
    access.act == Act::Write
        && (mentions(&access.path.loosely())
            || headers.get_all(header::CONTENT_TYPE).iter().any(|kind| mentions(kind.as_bytes())))
}

/// Also returns the whole body again.
pub(super) async fn read(headers: &HeaderMap, body: Body) -> Result<(Updates, Body)> {
    ensure!(!headers.contains_key(header::CONTENT_ENCODING), "a compressed push cannot be examined");
    let (start, body) =
        body::peek(body, 2 * UPDATES_BYTES, |start| !matches!(Updates::parse(start), Ok(None))).await?;
    Ok((Updates::parse(&start)?.context("the push ends before its list of refs does")?, body))
}

/// Git shows nothing of a 403 at this point, so it gets the reason as a server would give it.
pub(super) async fn refuse(
    updates: &Updates,
    denial: Denial,
    headers: &HeaderMap,
    body: Body,
) -> Response<Body> {
    if !headers.get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
        return denied(denial);
    }
    // It reads no answer before it has sent everything.
    body.into_data_stream().take_while(|piece| std::future::ready(piece.is_ok())).count().await;
    let mut response = Response::new(whole_body(updates.report(&denial)));
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-git-receive-pack-result"));
    response
}

impl Updates {
    /// `None` until the list is complete. Anything that git might read differently is an error.
    pub(crate) fn parse(mut data: &[u8]) -> Result<Option<Self>> {
        ensure!(data.len() <= 2 * UPDATES_BYTES, "the push has too many refs");
        let mut updates = Self::default();
        while let Some((digits, rest)) = data.split_at_checked(4) {
            let length = digits
                .iter()
                .try_fold(0, |length, &digit| Some(length * 16 + char::from(digit).to_digit(16)? as usize));
            let length = match length {
                Some(0) => return Ok(Some(updates)),
                Some(length @ 5..) => length - 4,
                _ => bail!("the push is not in git's format"),
            };
            let Some((line, rest)) = rest.split_at_checked(length) else { break };
            updates.add(
                str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line))
                    .context("the push is not in git's format")?,
            )?;
            data = rest;
        }
        Ok(None)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let (update, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.has_side_band |= capabilities.split(' ').any(|capability| capability.starts_with("side-band"));
        let is_id = |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|b| b.is_ascii_hexdigit());
        let is_ref = |name: &str| {
            name.starts_with("refs/")
                && !name.contains("..")
                && !name.contains("//")
                && !name.contains(char::is_control)
        };
        match update.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) && is_ref(name) => {
                self.refs.push((name.to_owned(), new.bytes().all(|b| b == b'0')))
            }
            ["push-cert"] => bail!("a signed push cannot be examined"),
            _ => bail!("the push has a line that is not a ref update"),
        }
        Ok(())
    }

    /// Every one of `secrets` must allow every update. Nothing may be deleted, with or without one.
    pub(super) fn check<'a>(
        &self,
        secrets: impl Iterator<Item = (&'a String, &'a SecretSettings)>,
    ) -> Result<(), Denial> {
        if let Some((name, _)) = self.refs.iter().find(|(_, is_deleted)| *is_deleted) {
            return Err(Denial::new(format!("the push deletes {name}, and deletions are always refused")));
        }
        for (secret, settings) in secrets {
            let patterns = settings.push.as_deref().unwrap_or_default();
            let is_allowed =
                |name: &str| patterns.iter().any(|pattern| matches_pattern(pattern, name.as_bytes()));
            if let Some((name, _)) = self.refs.iter().find(|(name, _)| !is_allowed(name)) {
                let allowed = if patterns.is_empty() {
                    "no ref, since it has no `push` list".to_owned()
                } else {
                    format!("only {}", patterns.join(", "))
                };
                return Err(Denial::new(format!(
                    "{name} may not be pushed: the secret {secret} allows {allowed}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> Option<String> {
        let names: Vec<_> = self.refs.iter().take(REFS_LOGGED).map(|(name, _)| name.as_str()).collect();
        (!names.is_empty()).then(|| format!("push {}", names.join(", ")))
    }

    /// What receive-pack says when it takes none of the updates.
    pub(super) fn report(&self, denial: &Denial) -> Vec<u8> {
        const LINE_CHARACTERS: usize = 900;
        let packet = |payload: &[u8]| [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat();
        let refusal = |(name, _): &(String, bool)| {
            format!("ng {name} steading: {}", denial.reason).chars().take(LINE_CHARACTERS).collect::<String>()
        };
        let lines = ["unpack ok".to_owned()].into_iter().chain(self.refs.iter().map(refusal));
        let report = lines.map(|line| packet((line + "\n").as_bytes())).chain([b"0000".to_vec()]);
        if !self.has_side_band {
            return report.flatten().collect();
        }
        report
            .flat_map(|packet_of_report| packet(&[&[1], &packet_of_report[..]].concat()))
            .chain(*b"0000")
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(lines: &[&str]) -> Vec<u8> {
        let spell = |line: &&str| {
            line.replace("OLD", &"1".repeat(40))
                .replace("NEW", &"a".repeat(40))
                .replace("NONE", &"0".repeat(40))
        };
        (lines.iter().map(spell).map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>()
            + "0000PACK")
            .into()
    }

    fn verdict(lines: &[&str]) -> String {
        let secret =
            SecretSettings { push: Some(vec!["refs/heads/agent/**".into()]), ..SecretSettings::default() };
        let checked = Updates::parse(&push(lines))
            .map_err(Denial::from)
            .and_then(|updates| updates.unwrap().check([(&"git".into(), &secret)].into_iter()));
        checked.map_or_else(|denial| denial.reason, |()| "allowed".into())
    }

    #[test]
    fn every_update_is_judged_and_anything_odd_is_refused() {
        for (lines, expected) in [
            (
                &[
                    "shallow OLD",
                    "NONE NEW refs/heads/agent/a/b\0 side-band-64k",
                    "OLD NEW refs/heads/agent/c\n",
                ][..],
                "allowed",
            ),
            (
                &["OLD NEW refs/heads/agent/a\0", "OLD NEW refs/heads/main"],
                "refs/heads/main may not be pushed",
            ),
            (&["OLD NEW refs/heads/main\0 refs/heads/agent/a"], "refs/heads/main may not be pushed"),
            (&["OLD NEW refs/tags/agent/a"], "may not be pushed"),
            (&["OLD NONE refs/heads/agent/a"], "deletions"),
            (&["OLD NEW refs/heads/agent/../main"], "not a ref update"),
            (&["OLD NEW refs/heads/agent/a\nOLD NEW refs/heads/main"], "not a ref update"),
            (&["push-cert\0", "OLD NEW refs/heads/main"], "signed"),
            (&[""], "not in git's format"),
        ] {
            assert!(verdict(lines).contains(expected), "{lines:?}: {}", verdict(lines));
        }
    }

    #[test]
    fn no_part_of_the_list_passes_for_all_of_it() {
        let whole = push(&["OLD NEW refs/heads/agent/a", "OLD NEW refs/heads/main"]);
        for length in 0..whole.len() - "PACK".len() {
            assert_eq!(Updates::parse(&whole[..length]).unwrap(), None);
        }
    }
}
