//! Loops that run on their own: leaving them, stopping them, and bringing them back.

use std::cell::Cell;
use std::path::Path;

use anyhow::Result;
use broker::Upstream;
use broker::policy::{Mode, Rule};
use broker::registries::Discovery;
use diagnostic::problem;
use store::{Effect, Filter, Scope, Store};

use super::attempt::{Attempt, detached_mark};
use super::{Entry, Order, earlier};
use crate::ending::{status, unmarked};
use crate::home::Home;
use crate::project_file::ProjectFile;
use crate::screen::{self, DIM, Live, PLAIN, Page};
use crate::session::{Lookup, is_running};
use crate::{background, terminal};

/// A project with one of these may need a package before the night is over.
const MANIFESTS: [&str; 4] = ["Cargo.toml", "package.json", "pyproject.toml", "requirements.txt"];

/// `origin` is the folder that the paths in the flags start at.
pub async fn leave(
    home: &Home,
    store: &Store,
    attempts: Vec<Attempt<'_>>,
    origin: &Path,
    json: bool,
) -> Result<u8> {
    if let Some(first) = attempts.first() {
        settle_registries(first, store).await?;
        first.worker.booking().equip().await?;
    }
    let entries: Vec<_> = attempts.into_iter().map(|attempt| attempt.entry).collect();
    let ids = spawn(home, &entries, origin)?;
    if ids.len() < entries.len() {
        let failed = screen::text::counted(entries.len() - ids.len(), "attempt");
        let text = format!("{failed} could not start; see `steading ls`, and then `steading log ID`");
        Page::progress().warning(&text).show()?;
    }
    for id in &ids {
        let (session, mut screen) = (Lookup { home, store }.named(id)?, Live::new(false, false));
        let start = store.latest(&session, &["started", "resumed"])?.map_or(0, |(sequence, _)| sequence - 1);
        let opening = store.latest(&session, &["loop"])?.map_or(0, |(sequence, _)| sequence);
        store.read(&session, start, |record| {
            if record.sequence <= opening {
                screen.show(&record);
            }
            Ok(())
        })?;
        screen.fresh_line().show()?;
        let mut page = Page::result();
        if json { page.json(&serde_json::json!({ "session": id }))? } else { page.line(PLAIN, id) }.show()?;
    }
    let advice = "`steading log --follow` shows it, and `steading loop --stop` stops it.\n\
        After a restart of the machine, `steading loop --revive` carries it on.";
    Page::progress().line(DIM, advice).show().map(|()| status::DONE)
}

fn spawn(home: &Home, entries: &[Entry], folder: &Path) -> Result<Vec<String>> {
    let mut command = background::command(home, &["loop", "--supervise"])?;
    Ok(background::start(command.current_dir(folder), Some(&serde_json::to_vec(entries)?))?.1)
}

/// The detached process itself.
pub async fn supervise(home: &Home, store: &Store) -> Result<u8> {
    let is_announced = Cell::new(false);
    let opened = |ids: &[String]| {
        ids.iter().try_for_each(|id| workspace::save(&detached_mark(home, id), &()))?;
        store.sync()?;
        is_announced.set(true);
        background::announce(Ok(ids))
    };
    let working = async {
        let mut attempts =
            super::prepare(home, store, serde_json::from_reader(std::io::stdin())?, false).await?;
        super::race::run(home, &mut attempts, false, &opened).await
    };
    let ended = working.await.map_err(unmarked);
    if !is_announced.get() {
        let early = problem("the loop ended before it was at work", "`steading log` says why");
        background::announce(Err::<(), _>(ended.as_ref().err().unwrap_or(&early)))?;
    }
    ended
}

pub async fn stop(home: &Home, store: &Store, id: Option<&str>) -> Result<u8> {
    let lookup = Lookup { home, store };
    let is_due =
        |session: &store::Session| is_running(home, session) || detached_mark(home, &session.id).exists();
    let mut candidates = id.map_or_else(
        || Ok(lookup.here().unwrap_or_default()),
        |id| lookup.named(id).map(|session| vec![session]),
    )?;
    candidates.sort_by_cached_key(|session| !is_running(home, session));
    let found = candidates
        .into_iter()
        .find(|session| is_due(session) && matches!(Order::of(store, session), Ok(Some(_))));
    let Some(session) = found else {
        return Page::progress().line(PLAIN, "No loop is running.").show().map(|()| status::DONE);
    };
    let rivals = earlier::rivals(store, &session)?;
    rivals.iter().try_for_each(|rival| workspace::remove_tree(&detached_mark(home, &rival.id)))?;
    // They share a process, which only those that still run can lead to.
    for rival in &rivals {
        background::stop(&home.session_folder(&rival.id)).await?;
    }
    let text = format!("Stopped {}. `steading loop --continue` goes on with it.", session.id);
    Page::progress().line(PLAIN, &text).show().map(|()| status::DONE)
}

pub fn revive(home: &Home, store: &Store) -> Result<u8> {
    let (mut status, mut revived) = (status::DONE, Vec::new());
    for session in store.sessions(&Filter::default())? {
        if !detached_mark(home, &session.id).exists()
            || is_running(home, &session)
            || revived.contains(&session.id)
        {
            continue;
        }
        match earlier::entries(home, store, &session)
            .and_then(|entries| spawn(home, &entries, session.folder.as_ref()))
        {
            Ok(ids) => revived.extend(ids),
            Err(error) => {
                screen::report(&unmarked(error).context(format!("could not revive {}", session.id)));
                status = status::FAILED;
            }
        }
    }
    revived.iter().fold(&mut Page::result(), |page, id| page.line(PLAIN, id)).show()?;
    let text = format!("Revived {}.", screen::text::counted(revived.len(), "loop"));
    Page::progress().line(DIM, &text).show().map(|()| status)
}

/// With nobody there, the question about the package registries would be a denial.
pub async fn settle_registries(attempt: &Attempt<'_>, store: &Store) -> Result<()> {
    let (booking, folder) = (attempt.worker.booking(), Path::new(&attempt.entry.folder));
    let root = &super::project_of(booking.home, booking.flags.within.as_deref(), folder)?.root;
    let (home, network) = (booking.home, &booking.config.network);
    let own = ProjectFile::in_force(root, store)?.network;
    let has_packages = MANIFESTS.iter().any(|name| root.join(name).exists() || folder.join(name).exists());
    if !has_packages || network.mode == Mode::None || own.mode.unwrap_or(network.mode) != Mode::Ask {
        return Ok(());
    }
    let scope = Scope::Project(root.to_string_lossy().into_owned());
    let grants = [store.grants(&scope)?, store.grants(&Scope::Always)?].concat();
    let answered =
        grants.iter().filter(|grant| grant.effect != Effect::Private).flat_map(|grant| grant.subject.parse());
    let listed = [&network.allow, &network.deny, &own.allow, &own.deny, &booking.flags.grants.allow];
    let rules: Vec<Rule> = listed.into_iter().flatten().cloned().chain(answered).collect();
    let discovery = Discovery::new(home.account.home.clone());
    let mut hosts = discovery.own_hosts().await;
    hosts.retain(|host| !rules.iter().any(|rule| rule.names(host)));
    hosts.dedup();
    let hosts = hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    if hosts.is_empty() {
        Ok(())
    } else if !terminal::has_person() {
        Page::progress().warning(&format!("it cannot install packages from {hosts}; `steading allow --registries` lets it")).show()
    } else if terminal::confirm(&format!("Nobody can be asked later. May this project read from the package registries that your own tools use ({hosts})?")).await? {
        let (_, found) = discovery.grants(&Upstream::new(&booking.config.upstream(&home.settings))?).await;
        found.iter().try_for_each(|grant| store.grant(&scope, grant))
    } else {
        Ok(())
    }
}
