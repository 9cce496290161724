//! Brings the user's new commits into the sandbox's repository. A ref that the agent has moved stays where it is.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use sandbox::Sandbox;
use wire::checkpoint::{ObjectId, Refs};
use wire::process::Exit;

use crate::git::Git;
use crate::manifest::Manifest;
use crate::project::locate;
use crate::repository::Repository;

const NAMED_REFS: usize = 5;

/// Takes a folder, what was checked out and what is to be, and then a name, an old id and a new one for each ref.
/// It prints the names that have moved.
const SCRIPT: &str = r#"cd "$1"; now="$(git symbolic-ref -q HEAD || :) $(git rev-parse -q --verify HEAD || :)"
was=$2 branch=$3 head=$4; shift 4; git index-pack --stdin > /dev/null
while [ $# -gt 0 ]; do
  if git update-ref "$1" "$3" "$2" 2> /dev/null || [ "$(git rev-parse -q --verify "$1")" = "$3" ]; then echo "$1"
  else case $1 in refs/heads/*) git update-ref "refs/remotes/host/${1#refs/heads/}" "$3" ;; esac; fi
  shift 3
done
[ "$now" = "$was" ] && [ "$branch $head" != "$was" ] && [ -n "$head" ] || exit 0
if [ -z "$branch" ]; then git update-ref --no-deref HEAD "$head"
elif [ "$(git rev-parse -q --verify "$branch")" = "$head" ]; then git symbolic-ref HEAD "$branch"; else exit 0; fi
git reset -q; echo HEAD"#;

/// Returns what the user is told.
pub(super) async fn bring(
    sandbox: &Sandbox,
    manifest: &mut Manifest,
    repository: &Repository,
) -> Result<Vec<String>> {
    let folder = repository.folder.as_ref();
    let Some(known) = manifest.repositories.iter().find(|known| known.folder.as_ref() == folder) else {
        return Ok(Vec::new());
    };
    let (before, mut now) = (known.refs.clone(), repository.refs()?);
    now.tips.retain(|name, tip| name != "refs/stash" && before.tips.get(name) != Some(tip));
    if now.tips.is_empty() && (&now.branch, &now.head) == (&before.branch, &before.head) {
        return Ok(Vec::new());
    }

    let ids = |refs: &Refs| refs.tips.values().chain(&refs.head).cloned().collect::<BTreeSet<_>>();
    let old = ids(&before).into_iter().map(|id| format!("^{id}\n"));
    let range: String = ids(&now).into_iter().map(|id| format!("{id}\n")).chain(old).collect();
    let git = Git::at(&locate(&manifest.project, folder));
    let feed = |arguments: &[&str], input: &[u8]| git.feed(arguments, |stdin| Ok(stdin.write_all(input)?));
    let objects = feed(&["rev-list", "--objects", "--ignore-missing", "--stdin"], range.as_bytes())?;
    let pack = feed(&["pack-objects", "--quiet", "--stdout"], &objects)?;

    let text = |id: Option<&ObjectId>| id.map(ToString::to_string).unwrap_or_default();
    let inside = locate(&manifest.root_inside, folder).to_string_lossy().into_owned();
    let was = format!("{} {}", before.branch.clone().unwrap_or_default(), text(before.head.as_ref()));
    let mut words: Vec<_> = ["/bin/sh", "-ec", SCRIPT, "sh", &inside, &was].map(str::to_owned).into();
    words.extend([now.branch.clone().unwrap_or_default(), text(now.head.as_ref())]);
    words.extend(
        now.tips.iter().flat_map(|(name, tip)| [name.clone(), text(before.tips.get(name)), tip.to_string()]),
    );
    let (exit, said) = sandbox.output(words, &mut &pack[..]).await?;
    let place = folder.map(|folder| format!("in {folder}, ")).unwrap_or_default();
    if exit != Exit::Code(0) {
        return Ok(vec![format!("{place}your commits could not be brought in: {said:.300}")]);
    }

    let has_moved = |name: &str| said.lines().any(|line| line == name);
    let (moved, stayed): (Vec<_>, Vec<_>) = now.tips.into_iter().partition(|(name, _)| has_moved(name));
    let short = |name: &str| name.splitn(3, '/').last().unwrap_or_default().to_owned();
    let mut notes = Vec::new();
    if !moved.is_empty() {
        let names: Vec<_> = moved.iter().take(NAMED_REFS).map(|(name, _)| short(name)).collect();
        notes.push(format!(
            "{place}moved {}{}",
            names.join(", "),
            if moved.len() > NAMED_REFS { " and more" } else { "" }
        ));
    }
    let own = stayed.iter().filter(|(name, _)| name.starts_with("refs/heads/")).map(|(name, _)| short(name));
    notes.extend(own.map(|name| {
        format!("{place}{name} has commits of the sandbox's, so yours are in host/{name} there")
    }));
    notes.extend(
        (has_moved("HEAD") && now.branch != before.branch)
            .then(|| format!("{place}checked out what you have")),
    );
    manifest.change_refs(folder, |refs| {
        refs.tips.extend(moved);
        if has_moved("HEAD") {
            (refs.branch, refs.head) = (now.branch, now.head);
        }
    });
    Ok(notes)
}
