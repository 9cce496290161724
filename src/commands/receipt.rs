//! `steading log --receipt`: what a session did, on one screen.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use store::audit::{Decision, Entry, Kind};
use store::{Event, Session, Store};
use workspace::Storage;

use super::diff::verb;
use crate::home::Home;
use crate::screen::text::{counted, dollars};
use crate::screen::transcript::changed;
use crate::screen::{BOLD, PLAIN, Page};

const LINES_OF_A_SECTION: usize = 20;

/// Each section counts how often something happened.
#[derive(Default, Serialize)]
pub struct Receipt {
    session: String,
    task: String,
    state: &'static str,
    changes: String,
    files: Vec<String>,
    cost: Option<f64>,
    tokens: u64,
    model_requests: usize,
    hosts: BTreeMap<String, usize>,
    secrets: BTreeMap<String, usize>,
    writes: BTreeMap<String, usize>,
    denials: BTreeMap<String, usize>,
    remedies: BTreeMap<String, usize>,
}

pub fn show(home: &Home, store: &Store, session: &Session, json: bool) -> Result<()> {
    let receipt = gather(home, store, session, true)?;
    if json { Page::result().json(&receipt)?.show() } else { receipt.fill(Page::result()).show() }
}

/// As plain text, and without the address of the user's model.
pub fn for_others(home: &Home, store: &Store, session: &Session) -> Result<String> {
    Ok(gather(home, store, session, false)?.fill(Page::plain()).into_text())
}

pub fn gather(home: &Home, store: &Store, session: &Session, names_model: bool) -> Result<Receipt> {
    let (id, task, state) = (session.id.clone(), session.title.clone(), super::ls::state(home, session));
    let mut receipt = Receipt {
        session: id,
        task,
        state,
        changes: "not saved yet".into(),
        cost: session.cost,
        ..Receipt::default()
    };
    if let Some((_, Event::Checkpoint { files, commits, has_work, .. })) =
        store.latest(session, &["checkpoint"])?
    {
        receipt.changes = changed(files, commits, has_work);
    }
    let changes = Storage::new(home.session_folder(&session.id))
        .checkpoint()?
        .map(|checkpoint| checkpoint.changes)
        .unwrap_or_default();
    receipt.files = changes.iter().map(|change| format!("{} {}", verb(change), change.path)).collect();
    store.read_audit(session, 0, |entry| {
        receipt.add(entry, names_model);
        Ok(true)
    })?;
    Ok(receipt)
}

impl Receipt {
    fn add(&mut self, Entry { request, completion, .. }: Entry, names_model: bool) {
        let count =
            |section: &mut BTreeMap<String, usize>, line: String| *section.entry(line).or_default() += 1;
        let what = format!("{} {}", request.method, request.url);
        if request.decision == Decision::Denied {
            request.remedy.into_iter().for_each(|remedy| count(&mut self.remedies, remedy));
            return count(&mut self.denials, format!("{what}: {}", request.reason));
        }
        if names_model || request.kind != Kind::Model {
            count(&mut self.hosts, request.host);
        }
        request.secrets.into_iter().for_each(|secret| count(&mut self.secrets, secret));
        let completion = completion.unwrap_or_default();
        self.tokens += completion.tokens.unwrap_or(0);
        match request.kind {
            Kind::Read => {}
            Kind::Model => self.model_requests += 1,
            Kind::Write => {
                let outcome =
                    [request.detail, completion.status.map(|status| status.to_string()), completion.error];
                count(
                    &mut self.writes,
                    outcome.into_iter().flatten().fold(what, |line, part| format!("{line} · {part}")),
                );
            }
        }
    }

    fn fill(&self, mut page: Page) -> Page {
        let mut section = |name: &str, mut lines: Vec<String>| {
            if let Some(more) = lines.len().checked_sub(LINES_OF_A_SECTION).filter(|&more| more > 0) {
                lines.splice(LINES_OF_A_SECTION.., [format!("and {more} more")]);
            }
            page.labelled(
                BOLD,
                &format!("{name:<9}"),
                &if lines.is_empty() { "none".to_owned() } else { lines.join("\n") },
            );
        };
        let tallied = |counts: &BTreeMap<String, usize>| {
            counts
                .iter()
                .map(
                    |(line, &count)| if count > 1 { format!("{line} ({count} times)") } else { line.clone() },
                )
                .collect()
        };
        section("session", vec![format!("{} · {}", self.session, self.state)]);
        section("task", self.task.lines().take(1).map(str::to_owned).collect());
        section("files", [std::slice::from_ref(&self.changes), &self.files].concat());
        let price = self.cost.map_or_else(
            || if self.model_requests > 0 { "price unknown".into() } else { dollars(0.0) },
            dollars,
        );
        section(
            "cost",
            vec![format!(
                "{price} · {} tokens · {}",
                self.tokens,
                counted(self.model_requests, "model request")
            )],
        );
        section("hosts", tallied(&self.hosts));
        section("secrets", tallied(&self.secrets));
        section("writes", tallied(&self.writes));
        section("denials", tallied(&self.denials));
        for remedy in self.remedies.keys().take(LINES_OF_A_SECTION) {
            page.line(PLAIN, &format!("          {remedy}"));
        }
        page
    }
}
