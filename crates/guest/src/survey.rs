//! Finds what changed in the workspace, and sends it to the host.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt};
use wire::checkpoint::{Found, Known, Mode, Repository, Stamp, Survey};
use wire::frame::{self, Channel};
use wire::limits::CHUNK_BYTES;
use wire::link::Stream;
use wire::path::RelativePath;
use worktree::{Kind, Visitor};

use crate::commits::Git;
use crate::processes::Processes;
use crate::stamps;

pub(crate) async fn run(survey: Survey, mut stream: Stream, processes: &Processes) -> io::Result<()> {
    let last = match report(&survey, &mut stream, processes).await {
        Ok(()) => Found::End,
        Err(error) => Found::Failed(format!("{error:#}")),
    };
    frame::send(&mut stream, &last).await
}

async fn report(survey: &Survey, stream: &mut Stream, processes: &Processes) -> Result<()> {
    let root = Path::new(&survey.root);
    let mut buffer = Vec::new();
    let known = Known::receive(stream, &mut buffer).await?;
    let mut tracked = BTreeSet::new();
    let unseen: HashMap<_, _> = known.sources.iter().copied().collect();
    for (index, start) in survey.repositories.iter().enumerate() {
        let folder = start.folder.as_ref().map_or(root.to_owned(), |folder| root.join(folder));
        let git = Git { folder, start, processes };
        if !git.was_used() {
            continue;
        }
        // Broken metadata must not cost the files too.
        tracked.extend(git.tracked(|path| !unseen.contains_key(path)).await.unwrap_or_default());
        if let Err(error) = git.send_commits(index, stream).await {
            frame::send(stream, &Found::CommitsLost { repository: index, reason: format!("{error:#}") })
                .await?;
        }
    }

    let mut changes = Changes {
        repositories: &survey.repositories,
        sources: &known.sources,
        unseen,
        ignored: known.ignored.iter().copied().collect(),
        tracked,
        ..Changes::new(root)
    };
    let (walked, differing) = stamps::differing(root, &known.sources, || {
        if survey.is_partial { Ok(()) } else { worktree::walk(root, &survey.excludes, &mut changes) }
    });
    walked?;
    let mut deleted = Vec::new();
    if !survey.is_partial {
        deleted.extend(changes.unseen.keys().flat_map(|&path| RelativePath::new(path)));
    }
    for (path, stamp) in
        differing.into_iter().filter(|(path, _)| survey.is_partial || !changes.unseen.contains_key(path))
    {
        // The walk may have made its folder readable since.
        let path = RelativePath::new(path)?;
        match root
            .join(&path)
            .symlink_metadata()
            .ok()
            .and_then(|found| Some((Stamp::of(&found), Mode::of(&found)?)))
        {
            Some((now, mode)) => changes.files.extend((now != stamp).then_some((path, mode))),
            None => deleted.push(path),
        }
    }
    for path in deleted {
        frame::send(stream, &Found::Deleted(path)).await?;
    }
    if let Some(most) = survey.file_bytes {
        changes
            .files
            .retain(|(path, _)| root.join(path).symlink_metadata().map_or(0, |file| file.len()) <= most);
    }
    for (path, mode) in changes.files {
        let Some((stamp, content)) = open(&root.join(&path), mode)? else {
            frame::send(stream, &Found::Deleted(path)).await?;
            continue;
        };
        frame::send(stream, &Found::File(path, mode, stamp)).await?;
        send_file(content, stream).await?;
    }
    for name in changes.left_out {
        frame::send(stream, &Found::LeftOut(name)).await?;
    }

    let Some(output) = survey.output.as_ref().map(Path::new) else { return Ok(()) };
    let mut kept = Changes { keeps_ignored: true, ..Changes::new(output) };
    if output.is_dir() {
        worktree::walk(output, "", &mut kept)?;
    }
    for (path, mode) in kept.files.into_iter().filter(|(_, mode)| *mode != Mode::Symlink) {
        if let Some((_, content)) = open(&output.join(&path), mode)? {
            frame::send(stream, &Found::Output(path)).await?;
            send_file(content, stream).await?;
        }
    }
    Ok(())
}

struct Changes<'a> {
    root: &'a Path,
    repositories: &'a [Repository],
    sources: &'a [(&'a [u8], Stamp)],
    /// The folders that hold them, once that is asked.
    source_folders: OnceCell<HashSet<&'a [u8]>>,
    /// Those that the walk has not met. Any left at its end were deleted.
    unseen: HashMap<&'a [u8], Stamp>,
    /// What was ignored at the start stays so, whatever became of the rules.
    ignored: HashMap<&'a [u8], Option<Stamp>>,
    /// What git has come to track counts, even where it is ignored.
    tracked: BTreeSet<RelativePath>,
    keeps_ignored: bool,
    files: Vec<(RelativePath, Mode)>,
    left_out: Vec<String>,
}

impl<'a> Changes<'a> {
    fn new(root: &'a Path) -> Self {
        Self {
            root,
            repositories: &[],
            sources: &[],
            source_folders: OnceCell::new(),
            unseen: HashMap::new(),
            ignored: HashMap::new(),
            tracked: BTreeSet::new(),
            keeps_ignored: false,
            files: Vec::new(),
            left_out: Vec::new(),
        }
    }

    fn held_sources(&self, folder: &RelativePath) -> bool {
        let folders = self.source_folders.get_or_init(|| {
            let mut folders = HashSet::new();
            for (path, _) in self.sources {
                let ends = (0..path.len()).rev().filter(|&at| path[at] == b'/');
                ends.take_while(|&end| folders.insert(&path[..end])).for_each(drop);
            }
            folders
        });
        folders.contains(folder.as_bytes())
    }
}

impl Visitor for Changes<'_> {
    fn repository(&mut self, folder: Option<&RelativePath>) -> Option<String> {
        let known = self.repositories.iter().find(|repository| repository.folder.as_ref() == folder);
        if known.is_none() {
            self.left_out.push(folder.map_or(".git/".to_owned(), |folder| format!("{folder}/.git/")));
        }
        known.map(|repository| repository.excludes.clone())
    }

    fn entry(&mut self, path: &RelativePath, kind: Kind, ignored: bool) -> bool {
        if kind != Kind::Folder && self.unseen.remove(path.as_bytes()).is_some() {
            return false;
        }
        let at_start = self.ignored.get(path.as_bytes()).copied();
        let is_inside_ignored = path.ancestors().any(|folder| self.ignored.contains_key(folder));
        let ignored = (ignored || at_start.is_some() || is_inside_ignored) && !self.keeps_ignored;
        if kind == Kind::Folder {
            if ignored && !self.held_sources(path) && self.tracked.range(path.descendants()).next().is_none()
            {
                if at_start.is_none() && !is_inside_ignored {
                    self.left_out.push(format!("{path}/"));
                }
                return false;
            }
            make_readable(&self.root.join(path), 0o500);
            return true;
        }

        let Ok(metadata) = self.root.join(path).symlink_metadata() else { return false };
        if ignored && !self.tracked.contains(path) {
            if at_start.flatten() != Some(Stamp::of(&metadata)) && !is_inside_ignored {
                self.left_out.push(path.to_string());
            }
        } else {
            self.files.extend(Mode::of(&metadata).map(|mode| (path.clone(), mode)));
        }
        false
    }

    fn unreadable(&mut self, folder: &RelativePath, error: io::Error) -> io::Result<()> {
        // Carrying on would report its files as deleted.
        if self.held_sources(folder) { Err(error) } else { Ok(()) }
    }
}

/// Tests of error handling leave files behind that their own owner may not read.
fn make_readable(path: &Path, needed: u32) {
    if let Ok(metadata) = path.metadata()
        && let mode = metadata.permissions().mode()
        && mode & needed != needed
    {
        let _ = std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode | needed));
    }
}

type Opened = ((Stamp, bool), Box<dyn Read>);

/// `None` if a program that still runs has removed it.
fn open(path: &Path, mode: Mode) -> Result<Option<Opened>> {
    let read = || -> io::Result<(_, Box<dyn Read>)> {
        if mode == Mode::Symlink {
            let stamp = Stamp::of(&path.symlink_metadata()?);
            return Ok((
                stamp,
                Box::new(io::Cursor::new(fs_err::read_link(path)?.into_os_string().into_vec())),
            ));
        }
        make_readable(path, 0o400);
        let file = fs_err::File::open(path)?;
        Ok((Stamp::of(&file.metadata()?), Box::new(file)))
    };
    match read() {
        Ok((stamp, content)) => Ok(Some(((stamp, stamp.is_settled()), content))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

async fn send_file(mut file: impl Read, stream: &mut Stream) -> Result<()> {
    let mut buffer = Vec::new();
    while file.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut buffer)? > 0 {
        frame::send_data(stream, Channel::Output, &buffer).await?;
        buffer.clear();
    }
    Ok(())
}

pub(crate) async fn send_content(mut source: impl AsyncRead + Unpin, stream: &mut Stream) -> Result<()> {
    let mut buffer = Vec::with_capacity(CHUNK_BYTES);
    while source.read_buf(&mut buffer).await? > 0 {
        frame::send_data(stream, Channel::Output, &buffer).await?;
        buffer.clear();
    }
    Ok(())
}
