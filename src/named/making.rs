//! `up`: makes a sandbox, or brings one into line with its settings. What is done already is not done again.

use anyhow::{Context, Result, ensure};
use diagnostic::problem;
use sandbox::{Backend, Sandbox};
use store::Store;
use wire::system::HOME_FOLDERS;
use workspace::{Filled, Parcel, Plan, Planning, Undelivered, remove_tree};

use super::calls::{Call, Visit, Visiting};
use super::record::{Launch, Record};
use super::{Named, Port, take_turn};
use crate::asking::Asker;
use crate::cli::{SandboxFlags, Up};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::network::Wiring;
use crate::person::Person;
use crate::project_file::{ProjectFile, Repository, Standing};
use crate::provisions::{Equipment, Provisions};
use crate::screen::Page;
use crate::session::{Choices, Session, Steps, current_project};
use crate::signals::{STOPPING, Signals};
use crate::terminal;
use crate::vendor::Vendor;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Made,
    Started,
    Restarted,
    Unchanged,
}

struct Making<'a> {
    named: Named<'a>,
    store: &'a Store,
    record: Record,
    /// Those that this `up` was asked for.
    new_ports: Vec<Port>,
}

pub async fn up<'a>(home: &'a Home, store: &'a Store, flags: Up) -> Result<(Named<'a>, Outcome)> {
    let (_turn, config) = (take_turn(home, &flags.name)?, home.config()?);
    let mut existing = Named::find(home, &flags.name);
    if let Some(unfinished) = existing.take_if(|named| !named.is_made()) {
        unfinished.remove(store).await?;
    }
    let earlier = existing.as_ref().map(Named::record).transpose()?;
    let (name, new_ports) = (flags.name.clone(), flags.publish.clone());
    let provisions = Provisions { home, config: &config };
    let (record, choices, _image) = settle(provisions, store, flags, earlier.clone()).await?;

    let mut signals = Signals::catch(STOPPING)?;
    let is_new = existing.is_none();
    let named = existing.map_or_else(|| Named::create(home, store, &name, &record), Ok)?;
    let mut making = Making { named: named.clone(), store, record, new_ports };
    let work = async {
        match &earlier {
            Some(earlier) => making.revise(earlier, provisions).await,
            None => making.make(choices).await.map(|()| Outcome::Made),
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = signals.stopping() => Err(crate::ending::Interrupted.into()),
    };
    if outcome.is_err() && is_new {
        named.remove(store).await?;
    }
    provisions.sweep()?;
    Ok((named, outcome?))
}

/// Reads and checks all the settings, and gets the image, which lasts as long as the last result.
async fn settle(
    provisions: Provisions<'_>,
    store: &Store,
    Up { name, sandbox, publish, unpublish, vendors, reset }: Up,
    earlier: Option<Record>,
) -> Result<(Record, Choices, Option<sandbox::Image>)> {
    let Provisions { home, config } = provisions;
    let project = earlier.as_ref().map_or_else(|| current_project(home), |record| Ok(record.project()))?;
    if current_project(home).is_ok_and(|here| here.root != project.root) {
        Page::progress().note(&format!("{name} is the sandbox of {}", project.root.display())).show()?;
    }
    let text = match ProjectFile::standing(&project.root, store).map_err(bad_usage)? {
        Standing::Absent if project.root.exists() => None,
        standing => {
            if let Standing::Untrusted(warning) = &standing {
                Page::progress().warning(warning).show()?;
            }
            // An edit must not strip a sandbox of what it has.
            store
                .trusted(&project.root.to_string_lossy())?
                .filter(|_| earlier.is_some() || matches!(standing, Standing::Trusted(_)))
        }
    };
    let project_file = text.unwrap_or_default();
    let own = ProjectFile::parse(&project_file, &project.root).map_err(bad_usage)?;
    let mut flags = sandbox.anchored()?;
    ensure!(
        !flags.in_place && flags.within.is_none(),
        bad_usage(anyhow::anyhow!("`up` takes neither --in-place nor --in"))
    );
    flags = flags.over(
        earlier.as_ref().filter(|_| !reset).map_or_else(SandboxFlags::default, |record| record.flags.clone()),
    );
    if let Some(Record { launch, .. }) = &earlier {
        if flags.backend.is_some_and(|backend| backend != launch.backend) {
            let what = format!(
                "{name} runs on {}, and its files cannot move to another back end",
                launch.backend.name()
            );
            return Err(bad_usage(problem(
                what,
                format!("apply its changes, and `steading rm {name}` first"),
            )));
        }
        flags.backend = Some(launch.backend);
    }
    let mut choices = Choices::new(home, config, &project, &flags, &own)?;
    if choices.backend == Backend::Host {
        return Err(bad_usage(problem(
            "the host back end has no named sandboxes",
            "use bwrap, firecracker, qemu or kubernetes",
        )));
    }
    flags.backend = Some(choices.backend);

    let mut grants = flags.grants.clone();
    grants.add(own.lasting_grants());
    Wiring::new(home, config, &project.root, &own, &grants, true).map_err(bad_usage)?;
    let known = earlier.iter().filter(|_| !reset).flat_map(|record| &record.launch.vendors);
    let hire = |name: &String| Ok(Vendor::open(home, name)?.hire(home, config, None)?.vendor.name);
    let vendors = known.chain(&vendors).map(hire).collect::<Result<_>>()?;
    choices.needs_image |= !choices.packages.is_empty();
    let Equipment { image, pod, .. } = choices.equip(provisions).await?;
    let label = choices.image.clone().unwrap_or(images::DEFAULT_IMAGE.into());
    let launch = Launch {
        backend: choices.backend,
        image: image.as_ref().map(|image| (label, image.id.clone())),
        pod_image: pod.map(|pod| pod.image),
        resources: choices.resources,
        mounts: choices.mounts.clone(),
        grants,
        vendors,
    };
    let (mut own_ports, clones, set_up) =
        earlier.map(|record| (record.own_ports, record.clones, record.set_up)).unwrap_or_default();
    own_ports.retain(|port| !reset && !unpublish.iter().chain(&publish).any(|other| other.host == port.host));
    own_ports.extend(publish);
    let others = own.sandbox.ports.iter().filter(|port| !own_ports.iter().any(|own| own.host == port.host));
    let ports = own_ports.iter().chain(others).copied().collect();
    let (root, directory) = (project.root, project.directory);
    Ok((
        Record { root, directory, flags, own_ports, project_file, launch, ports, clones, set_up },
        choices,
        image,
    ))
}

impl Making<'_> {
    async fn make(&mut self, choices: Choices) -> Result<()> {
        let (named, record) = (&self.named, &self.record);
        record.save(&named.state())?;
        let mut options = choices.options(named.home);
        options.foreign.extend(
            record.project_file()?.repositories.iter().map(|repository| record.root.join(repository.name())),
        );
        (options.is_lasting, options.image) = (true, record.image_id().map(str::to_owned));
        let plan = Plan::new(Planning::start(&record.project(), options), named.storage())?;
        let mut filled = plan.fill().context("could not copy the project")?;
        named.start()?;
        if record.launch.backend.is_machine() {
            let Filled { parcels, manifest, .. } = &mut filled;
            let (visiting, parcels) =
                (named.visit(Visit::default()).await?, parcels.drain(..).chain(self.parcels()).collect());
            let delivering = async {
                let delivered = workspace::deliver(&visiting.sandbox.link, parcels, manifest, false).await?;
                named.storage().secure(delivered, manifest).await
            };
            delivering.await.context(Undelivered)?;
            named.storage().drop_delivered()?;
        }
        Session::beside(named.home, self.store, &named.id)?.tell_of(&filled)?;
        self.complete().await?;
        self.named.finish_making()
    }

    async fn revise(&mut self, earlier: &Record, provisions: Provisions<'_>) -> Result<Outcome> {
        let (named, record) = (&self.named, &mut self.record);
        let is_fit = record.launch == earlier.launch && named.status().await.is_ok();
        let was_up = !is_fit && named.stop().await?;
        if record.image_id() != earlier.image_id() {
            record.set_up.clear();
            keep_only_homes(provisions, named, earlier, record)?;
        }
        // A new pod has only the workspace and the home of the one before.
        if !is_fit && record.launch.backend == Backend::Kubernetes {
            record.set_up.clear();
        }
        record.save(&named.state())?;
        if !is_fit {
            named.start()?;
        }
        if record.launch.backend.is_machine() && !is_fit && !record.launch.mounts.is_empty() {
            let visiting = named.visit(Visit::default()).await?;
            workspace::send_parcels(&visiting.sandbox.link, self.parcels().collect()).await?;
        }
        self.complete().await?;
        Ok(match (is_fit, was_up) {
            (true, _) => Outcome::Unchanged,
            (_, true) => Outcome::Restarted,
            _ => Outcome::Started,
        })
    }

    /// A machine's stand-ins for the mounts that the user named.
    fn parcels(&self) -> impl Iterator<Item = Parcel> {
        self.record.launch.mounts.iter().map(|mount| Parcel::of(mount, self.named.home.own_folders()))
    }

    /// Does what takes a running sandbox: ports, clones and set-up commands.
    async fn complete(&mut self) -> Result<()> {
        self.named.publish(&self.record.ports, &self.new_ports).await?;
        let own = self.record.project_file()?;
        let is_new =
            |wanted: &&Repository| !self.record.clones.iter().any(|made| made.name() == wanted.name());
        let wanted: Vec<_> = own.repositories.iter().filter(is_new).collect();
        let done = own
            .sandbox
            .setup
            .iter()
            .zip(&self.record.set_up)
            .take_while(|(wanted, done)| wanted == done)
            .count();
        if wanted.is_empty() && done == own.sandbox.setup.len() {
            return Ok(());
        }
        let visit = Visit { is_attended: terminal::has_person(), ..Visit::default() };
        let Visiting { sandbox, notices, .. } = self.named.visit(visit).await?;
        let (session, mut asker) =
            (Session::beside(self.named.home, self.store, &self.named.id)?, Asker::of_supervisor(notices));
        let work = async {
            for repository in wanted {
                self.clone_inside(&sandbox, &session, repository).await?;
            }
            self.record.set_up.truncate(done);
            for line in &own.sandbox.setup[done..] {
                let steps = Steps { sandbox: &sandbox, session: &session, is_shown: true };
                steps
                    .step(line, ["/bin/sh", "-ec", line].map(str::to_owned).into())
                    .await
                    .context("a set-up command failed")?;
                self.record.set_up.push(line.clone());
                self.record.save(&self.named.state())?;
            }
            Ok(())
        };
        tokio::select! {
            done = work => done,
            failed = asker.attend(&session, &Person::Watching) => match failed? {},
        }
    }

    /// It is cloned under another name first, so that a failure leaves nothing in the way of the next try.
    async fn clone_inside(
        &mut self,
        sandbox: &Sandbox,
        session: &Session<'_>,
        repository: &Repository,
    ) -> Result<()> {
        const SCRIPT: &str = r#"[ ! -e "$1" ] || { echo "$1 is there already"; exit 1; }
            rm -rf .steading-clone; git clone --quiet ${3:+--branch "$3"} ${4:+-c "user.name=$4"} ${5:+-c "user.email=$5"} -- "$2" .steading-clone
            mv .steading-clone "$1""#;
        let (name, url, branch) =
            (repository.name(), &repository.url, repository.branch.as_deref().unwrap_or_default());
        Page::progress().note(&format!("cloning {url}")).show()?;
        let [user, address] = self.record.project().committer();
        let words =
            ["/bin/sh", "-ec", SCRIPT, "sh", name, url, branch, &user, &address].map(str::to_owned).into();
        let steps = Steps { sandbox, session, is_shown: false };
        steps
            .step(&format!("git clone {url}"), words)
            .await
            .with_context(|| format!("could not clone {name}"))?;
        let storage = self.named.storage();
        storage.of_clone(name).begin_clone(sandbox, &storage, &self.record.root.join(name)).await?;
        self.record.clones.push(repository.clone());
        self.record.save(&self.named.state())
    }
}

impl Named<'_> {
    /// Only the failure of one that is `needed` is an error.
    pub(super) async fn publish(&self, ports: &[Port], needed: &[Port]) -> Result<()> {
        let (failures, _): (Vec<(Port, String)>, _) = self.call(Call::Publish(ports.to_vec())).await?;
        for (port, reason) in failures {
            let what = format!("port {} could not be published: {reason}", port.host);
            ensure!(
                !needed.contains(&port),
                problem(what, format!("choose another, as in --publish 8080:{}", port.inside))
            );
            Page::progress().warning(&what).show()?;
        }
        Ok(())
    }
}

/// What was changed in one image does not fit another. A machine sees to this itself, when it boots.
fn keep_only_homes(
    provisions: Provisions<'_>,
    named: &Named<'_>,
    earlier: &Record,
    record: &Record,
) -> Result<()> {
    let layer = |record: &Record| {
        let image = record.image_id().map(|id| provisions.shelf().open(id)).transpose()?;
        anyhow::Ok(image.map(|image| sandbox::image_layer(&named.storage().sandbox(), &image)))
    };
    let (Some(old), Some(new)) = (layer(earlier)?.filter(|old| old.exists()), layer(record)?) else {
        return Ok(());
    };
    fs_err::create_dir_all(&new)?;
    for home in HOME_FOLDERS.iter().filter(|home| old.join(home).symlink_metadata().is_ok()) {
        remove_tree(&new.join(home))?;
        fs_err::rename(old.join(home), new.join(home))?;
    }
    remove_tree(&old)
}
