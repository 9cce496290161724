//! Building an image. Its commands run in a sandbox, and its files come back over the link.

use anyhow::{Context, Result};
use images::{Draft, FALLBACK_BASE, Progress, Recipe, apt};
use sandbox::{Backend, Image};
use wire::Open;

use super::Provisions;
use crate::cli::Grants;
use crate::resources::Resources;
use crate::session::{Errand, Steps};

pub struct Build<'a> {
    pub name: &'a str,
    pub recipe: Recipe,
    pub backend: Backend,
    pub grants: &'a Grants,
    /// Even if the same has been built before.
    pub is_fresh: bool,
    /// Otherwise the commands' output is shown only if they fail.
    pub is_shown: bool,
}

impl Provisions<'_> {
    pub async fn build(self, build: Build<'_>) -> Result<Image> {
        let (shelf, recipe) = (self.shelf(), &build.recipe);
        let base = match recipe.base.as_deref().or((!self.has_apt()).then_some(FALLBACK_BASE)) {
            Some(name) => Some(self.image(name).await?),
            None => None,
        };
        let key = recipe.key(base.as_ref().map(|base| base.id.as_str()))?;
        if let Some(same) = shelf.with_key(&key).filter(|_| !build.is_fresh) {
            return Ok(same);
        }
        let (mut base, installation) = match base {
            Some(base) => (base, recipe.installation()),
            None => (self.seed(&recipe.packages, &key)?, Some(apt::germination())),
        };
        base.environment.extend(recipe.env.clone());

        let equipment =
            self.equip_with(build.backend, Some(base.clone()), Resources::of(&self.config.sandbox)).await?;
        let mut draft = shelf.draft()?;
        let work = async |steps: Steps<'_>| {
            let steps = Steps { is_shown: build.is_shown, ..steps };
            let _progress =
                (!build.is_shown).then(|| Progress::waiting(&format!("Building the image {}", build.name)));
            let installation = installation.map(|words| ("install the packages".to_owned(), words));
            let commands = recipe
                .commands
                .iter()
                .map(|line| (line.clone(), ["/bin/sh", "-ec", line].map(str::to_owned).into()));
            for (title, words) in installation.into_iter().chain(commands) {
                steps.step(&title, words).await?;
            }
            steps.sandbox.quiesce().await?;
            let mut stream = steps.sandbox.open(&Open::Export).await?;
            let unpack = move |files: &mut dyn std::io::Read| draft.add_layer(files).map(|_| draft);
            tree::receive(&mut stream, Draft::MOST_BYTES, unpack)
                .await
                .context("could not keep the image's files")
        };
        let mut draft =
            Errand::carry_out(self, &format!("image build {}", build.name), equipment, build.grants, work)
                .await?;
        if !build.backend.is_machine() {
            draft.inherit_owners(&base)?;
        }
        draft.environment = base.environment.clone();
        let image = shelf.keep(
            draft,
            format!("built on {}", recipe.base.as_deref().unwrap_or("stock packages")),
            key,
        )?;
        drop(base);
        self.sweep().map(|_| image)
    }

    /// A root with the packages in it, but not installed yet.
    fn seed(self, packages: &[String], key: &str) -> Result<Image> {
        Progress::announce("Downloading packages with apt");
        let (shelf, folder) = (self.shelf(), self.home.data.join("downloads").join(key));
        let mut draft = shelf.draft()?;
        apt::run_here(&apt::seed(packages), &folder, |files| draft.add_layer(files))?;
        shelf.keep(draft, "packages".into(), String::new())
    }
}
