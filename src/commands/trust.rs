//! `steading trust`

use anyhow::Result;
use diagnostic::problem;

use crate::cli::Trust;
use crate::ending::{bad_usage, status};
use crate::home::Home;
use crate::project_file::ProjectFile;
use crate::screen::{BOLD, GREEN, PLAIN, Page};
use crate::session::current_project;
use crate::terminal;

pub async fn run(home: &Home, flags: Trust, json: bool) -> Result<u8> {
    let (root, store) = (current_project(home)?.root, home.store()?);
    let (project, path) = (root.to_string_lossy(), ProjectFile::path(&root));
    if flags.revoke {
        store.trust(&project, None)?;
        return Page::progress()
            .line(PLAIN, &format!("{} has no effect now.", path.display()))
            .show()
            .map(|()| status::DONE);
    }
    let missing = || problem(format!("there is no {}", path.display()), "docs/network.md describes the file");
    let text = ProjectFile::text(&root).map_err(bad_usage)?.ok_or_else(missing)?;
    ProjectFile::parse(&text, &root).map_err(bad_usage)?;

    let mut page = Page::result();
    if json {
        page.json(&serde_json::json!({ "file": path, "text": text }))?;
    } else {
        let earlier = store.trusted(&project)?;
        page.line(BOLD, &path.display().to_string());
        for line in text.lines() {
            let is_new = earlier.as_ref().is_some_and(|earlier| !earlier.lines().any(|old| old == line));
            if is_new {
                page.line(GREEN, &format!("+ {line}"))
            } else {
                page.line(PLAIN, &format!("  {line}"))
            };
        }
    }
    page.show()?;
    if terminal::has_person() && !terminal::confirm("Give this project's sandboxes all that?").await? {
        return Ok(status::FAILED);
    }
    store.trust(&project, Some(&text))?;
    store.sync()?;
    Page::progress().line(PLAIN, "Trusted, until the file changes.").show().map(|()| status::DONE)
}
