//! `steading cp`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use diagnostic::problem;
use wire::{Ack, Open, frame};

use crate::cli::Cp;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::{Named, check_name};
use crate::screen::Page;

pub async fn run(home: &Home, Cp { from, to }: Cp) -> Result<()> {
    let what = || format!("could not copy {} to {}", from.display(), to.display());
    match (inside(&from), inside(&to)) {
        (None, Some((name, place))) => {
            put(Named::open(home, name)?, from.clone().into(), place).await.with_context(what)
        }
        (Some((name, source)), None) => {
            take(Named::open(home, name)?, source, to.as_ref()).await.with_context(what)
        }
        _ => Err(bad_usage(problem(
            "one of the two must be in a sandbox, and only one",
            "write that one as NAME:PATH",
        ))),
    }
}

/// A local path with a colon can start with `./`.
fn inside(argument: &OsStr) -> Option<(&str, &Path)> {
    let (name, path) = argument.as_bytes().split_at(argument.as_bytes().iter().position(|&b| b == b':')?);
    Some((
        str::from_utf8(name).ok().filter(|name| check_name(name).is_ok())?,
        OsStr::from_bytes(&path[1..]).as_ref(),
    ))
}

async fn put(named: Named<'_>, source: PathBuf, place: &Path) -> Result<()> {
    let (real, own) = (fs_err::canonicalize(&source)?, named.home.own_folders());
    anyhow::ensure!(
        !own.iter().any(|own| own.starts_with(&real)),
        "it holds steading's own folder, which is never given to a sandbox"
    );
    let (visiting, _brief) = named.look_in().await?;
    let mut stream =
        visiting.sandbox.open(&Open::Put { place: place.into(), name: name_of(&source) }).await?;
    tree::send(&mut stream, move |packer| tree::pack_copy(packer, &source)).await?;
    frame::receive::<Ack>(&mut stream).await?.map_err(|reason| anyhow!("{reason:.500}"))
}

async fn take(named: Named<'_>, source: &Path, place: &Path) -> Result<()> {
    let target = tree::target_of(place, name_of(source).as_deref())?;
    let (visiting, _brief) = named.look_in().await?;
    let mut stream = visiting.sandbox.open(&Open::Take(source.into())).await?;
    let left_out = tree::receive(&mut stream, u64::MAX, move |copy| {
        tree::unpack_copy(copy, &target, tree::Git::LeftOut)
    })
    .await?;
    if left_out {
        Page::progress().warning("every .git was left out, since your git would obey its hooks and config; `steading apply` brings commits").show()?;
    }
    Ok(())
}

/// `FOLDER/.` has none: it stands for what the folder holds.
fn name_of(source: &Path) -> Option<OsString> {
    source.file_name().filter(|_| !source.as_os_str().as_bytes().ends_with(b"/.")).map(Into::into)
}
