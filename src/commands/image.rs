//! `steading image`

use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use diagnostic::{did_you_mean, problem};
use images::Recipe;
use sandbox::{Backend, Image};
use serde_json::json;

use crate::cli::{BuildImage, ImageCommand};
use crate::config;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::provisions::{Build, Provisions};
use crate::screen::text::{age, megabytes};
use crate::screen::{PLAIN, Page, table};

pub async fn run(home: &Home, command: ImageCommand, json: bool) -> Result<()> {
    let provisions = Provisions { home, config: &home.config()? };
    let checked = |name: &str| images::check_name(name).map_err(bad_usage);
    let (name, image) = match command {
        ImageCommand::Ls => return list(provisions, json),
        ImageCommand::Rm { names } => return remove(provisions, &names),
        ImageCommand::Export { name, archive } => return export(provisions, &name, archive.as_deref()).await,
        ImageCommand::Import { name, archive } => {
            checked(&name)?;
            (
                name,
                import(provisions, &archive)
                    .with_context(|| format!("could not import {}", archive.display()))?,
            )
        }
        ImageCommand::Pull { name, reference } => {
            checked(&name)?;
            let image = provisions.pull(reference.as_ref().unwrap_or(&name)).await?;
            (name, image)
        }
        ImageCommand::Build(flags) => {
            checked(&flags.name)?;
            let (name, recipe) = (flags.name.clone(), recipe(&flags).map_err(bad_usage)?);
            let backend = flags.backend.unwrap_or(Backend::Bwrap);
            let build = Build {
                name: &name,
                recipe,
                backend,
                grants: &flags.grants,
                is_fresh: flags.fresh,
                is_shown: true,
            };
            let image =
                provisions.build(build).await.with_context(|| format!("could not build the image {name}"))?;
            (name, image)
        }
    };
    provisions.shelf().name(&name, &image)?;
    provisions.sweep()?;
    let size = megabytes(provisions.shelf().details(&image.id)?.bytes);
    if json {
        Page::result().json(&describe(provisions, &name, &image.id))?.show()?;
    }
    Page::progress()
        .line(PLAIN, &format!("The image {name} is ready ({size}). Use it with --image {name}."))
        .show()
}

fn import(provisions: Provisions<'_>, archive: &Path) -> Result<Image> {
    let origin = format!("imported from {}", archive.file_name().unwrap_or_default().display());
    if archive == Path::new("-") {
        ensure!(!io::stdin().is_terminal(), "no archive is on the input");
        return provisions.shelf().import(io::stdin().lock(), None, "imported".into());
    }
    let file = std::fs::File::open(archive)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(problem(
            "it is a folder",
            "pipe it in: `tar -C FOLDER -c . | steading image import NAME -`",
        ));
    }
    provisions.shelf().import(file, metadata.is_file().then_some(metadata.len()), origin)
}

async fn export(provisions: Provisions<'_>, name: &str, archive: Option<&Path>) -> Result<()> {
    let image = provisions.image(name).await?;
    let Some(archive) = archive.filter(|archive| *archive != Path::new("-")) else {
        ensure!(
            !io::stdout().is_terminal(),
            bad_usage(problem("an archive is not for a terminal", "name a file"))
        );
        return images::export(&image, name, io::BufWriter::new(io::stdout().lock()));
    };
    // A device or a pipe must not be replaced by a file.
    if archive.exists() && !archive.is_file() {
        return images::export(&image, name, io::BufWriter::new(fs_err::File::create(archive)?));
    }
    let whole = std::path::absolute(archive)?;
    let draft = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(whole.parent().unwrap_or(&whole))?;
    images::export(&image, name, io::BufWriter::new(&draft))
        .with_context(|| format!("could not export {name}"))?;
    draft.persist(archive)?;
    Page::progress()
        .line(PLAIN, &format!("`steading image import {name} {}` takes it in.", archive.display()))
        .show()
}

/// The flags add to the file. With neither, the name is that of one of our own.
fn recipe(flags: &BuildImage) -> Result<Recipe> {
    let has_flags = flags.base.is_some() || !flags.packages.is_empty() || !flags.commands.is_empty();
    let mut recipe: Recipe = match (&flags.file, Recipe::built_in().get(flags.name.as_str())) {
        (Some(file), _) => config::parse(&config::read(file)?.replace("\r\n", "\n"), file)?,
        (None, _) if has_flags => Recipe::default(),
        (None, Some(text)) => config::parse(text, flags.name.as_ref())?,
        (None, None) => {
            return Err(problem(
                "there is nothing to build from",
                "give a recipe's file, or --base, --package and --run",
            ));
        }
    };
    recipe.base = flags.base.clone().or(recipe.base);
    recipe.packages.extend(flags.packages.clone());
    recipe.commands.extend(flags.commands.clone());
    ensure!(
        flags.backend.is_none_or(Backend::isolates),
        "an image is built only in a sandbox, not on the host back end"
    );
    recipe.check().map(|()| recipe)
}

fn describe(provisions: Provisions<'_>, name: &str, id: &str) -> serde_json::Value {
    let details = provisions.shelf().details(id).ok();
    let made = details.as_ref().and_then(|details| jiff::Timestamp::try_from(details.made).ok());
    json!({ "name": name, "id": id, "made": made, "bytes": details.as_ref().map(|details| details.bytes), "origin": details.map(|details| details.origin) })
}

fn list(provisions: Provisions<'_>, json: bool) -> Result<()> {
    let shelf = provisions.shelf();
    let names = shelf.names();
    if json {
        return names
            .iter()
            .try_for_each(|(name, id)| Page::result().json(&describe(provisions, name, id))?.show());
    }
    if names.is_empty() {
        return Page::progress()
            .line(
                PLAIN,
                "There are no images yet. `--image base` and `--image dev` build those on first use.",
            )
            .show();
    }
    let row = |(name, id): (String, String)| match shelf.details(&id) {
        Ok(details) => [
            name,
            id,
            age(details.made.try_into().unwrap_or_default()),
            megabytes(details.bytes),
            details.origin,
        ],
        Err(_) => [name, id, "-".into(), "-".into(), "damaged".into()],
    };
    table::show(["IMAGE", "ID", "AGE", "SIZE", "ORIGIN"], names.into_iter().map(row))
}

fn remove(provisions: Provisions<'_>, names: &[String]) -> Result<()> {
    let shelf = provisions.shelf();
    let known = shelf.names();
    if let Some(unknown) = names.iter().find(|name| !known.contains_key(*name)) {
        let hint = format!(
            "{}`steading image ls` lists them",
            did_you_mean(unknown, known.keys().map(String::as_str))
        );
        return Err(bad_usage(problem(format!("there is no image `{unknown}`"), hint)));
    }
    names.iter().try_for_each(|name| shelf.unname(name))?;
    let kept = if provisions.sweep()? > 0 {
        " The files of an image stay for as long as a session needs them."
    } else {
        ""
    };
    Page::progress().line(PLAIN, &format!("Removed {}.{kept}", names.join(", "))).show()
}
