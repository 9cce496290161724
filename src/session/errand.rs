//! A session without a project, such as an image's build. With nothing of the user's in it, it may read
//! from the network unasked.

use anyhow::{Result, anyhow};
use broker::policy::Mode;
use broker::registries::Discovery;
use diagnostic::Report;
use sandbox::Sandbox;
use store::Event;
use wire::frame::Channel;
use wire::process::Exit;
use workspace::{Checkpoint, Project};

use super::Session;
use super::running::open_gate;
use crate::cli::Grants;
use crate::ending::{Ending, status};
use crate::network::Wiring;
use crate::project_file::ProjectFile;
use crate::provisions::{Equipment, Provisions};
use crate::screen::text::uncoloured;
use crate::screen::{CYAN, DIM, Live, Page};

const KEPT_OUTPUT_BYTES: usize = 2000;

pub struct Errand<'a> {
    pub sandbox: Sandbox,
    /// Whether the commands' output is shown as it comes.
    pub is_shown: bool,
    session: Session<'a>,
}

impl Errand<'_> {
    pub async fn carry_out<T>(
        Provisions { home, config }: Provisions<'_>,
        title: &str,
        equipment: Equipment,
        grants: &Grants,
        work: impl AsyncFnOnce(&mut Errand<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut rules = ProjectFile::default();
        rules.network.mode = (config.network.mode == Mode::Ask).then_some(Mode::Read);
        rules.network.private = Discovery::new(home.account.home.clone()).own_hosts().await;
        let wiring = Wiring::new(home, config, &home.data, &rules, grants, false)?;
        let (store, project) =
            (home.store()?, Project { root: home.data.clone(), directory: home.data.clone() });
        let mut session = Session::create(home, &store, &project, title, Live::new(false, true))?;
        session.begin(equipment.backend, None, false)?;

        let mut spec = home.bare_sandbox(equipment, &session.storage)?;
        let (proxy, _, mut asker) = open_gate(&session, wiring, &mut spec)?;
        (spec.directory, spec.overlays) = ("/tmp".into(), true);
        let (done, mut session) = match async { spec.launch()?.connect(&spec).await }.await {
            Ok(mut sandbox) => {
                sandbox
                    .connections
                    .take()
                    .map(|(relayed, direct)| tokio::spawn(proxy.serve(relayed, direct)));
                let mut errand = Errand { sandbox, is_shown: false, session };
                let done = work(&mut errand).await;
                errand.sandbox.stop().await;
                (done, errand.session)
            }
            Err(error) => (Err(error), session),
        };
        session.keep(Checkpoint::default())?;
        asker.finish(&session)?;
        let failure = |error| Ending::Failed(anyhow!(Report::of(error).summary()), status::FAILED);
        session.record(done.as_ref().err().map_or(Ending::Done, failure).event())?;
        done
    }

    /// A command that must succeed.
    pub async fn step(&mut self, title: &str, words: Vec<String>) -> Result<()> {
        self.attend(title, words, None).await
    }

    /// The same for one whose output is data.
    pub async fn run(
        &mut self,
        title: &str,
        words: Vec<String>,
        mut output: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.attend(title, words, Some(&mut output)).await
    }

    async fn attend(&mut self, title: &str, words: Vec<String>, mut data: Option<Sink<'_>>) -> Result<()> {
        self.session.record(Event::Command { arguments: vec![title.to_owned()] })?;
        if self.is_shown {
            Page::progress().labelled(CYAN.bold(), "$", title).show()?;
        }
        let mut end = Vec::new();
        let hear = |channel, bytes: &[u8]| match &mut data {
            Some(data) if channel == Channel::Output => data(bytes),
            _ if self.is_shown => Page::progress().put(DIM, &plain(bytes)).show(),
            _ => {
                end.extend(bytes);
                end.drain(..end.len().saturating_sub(KEPT_OUTPUT_BYTES));
                Ok(())
            }
        };
        match self.sandbox.run(words, hear).await {
            Ok(Exit::Code(0)) => Ok(()),
            Ok(exit) => {
                let what = format!("`{title}` ended with {}", exit.status());
                Err(if end.is_empty() { anyhow!(what) } else { anyhow!(plain(&end)).context(what) })
            }
            Err(error) => Err(self.sandbox.explain(error).await),
        }
    }
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

fn plain(output: &[u8]) -> String {
    uncoloured(&String::from_utf8_lossy(output))
}
