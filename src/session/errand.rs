//! A session without a project, such as an image's build. With nothing of the user's in it, it may read
//! from the network unasked.

use anyhow::{Result, anyhow};
use broker::policy::Mode;
use broker::registries::Discovery;
use diagnostic::Report;
use sandbox::Backend;
use store::Store;
use workspace::{Checkpoint, Project};

use super::{Session, Steps};
use crate::asking::Asker;
use crate::cli::Grants;
use crate::ending::{Ending, status};
use crate::home::Home;
use crate::network::Wiring;
use crate::project_file::ProjectFile;
use crate::provisions::{Equipment, Provisions};
use crate::screen::Live;

pub struct Errand;

impl Errand {
    pub async fn carry_out<T>(
        Provisions { home, config }: Provisions<'_>,
        title: &str,
        equipment: Equipment,
        grants: &Grants,
        work: impl AsyncFnOnce(Steps<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut rules = ProjectFile::default();
        rules.network.mode = (config.network.mode == Mode::Ask).then_some(Mode::Read);
        rules.network.private = Discovery::new(home.account.home.clone()).own_hosts().await;
        let wiring = Wiring::new(home, config, &home.data, &rules, grants, false)?;
        let store = home.store()?;
        let mut session = Self::begin(home, &store, title, equipment.backend)?;

        let mut spec = home.bare_sandbox(equipment, &session.storage)?;
        let (proxy, gate, notices) = wiring.open_for(&mut spec, home, &session.summary)?;
        (spec.directory, spec.overlays) = ("/tmp".into(), true);
        let doing = async {
            let mut sandbox = spec.launch()?.connect(&spec).await?;
            proxy.attend(sandbox.connections.take());
            let done = match work(Steps { sandbox: &sandbox, session: &session, is_shown: false }).await {
                Err(error) if error.is::<std::io::Error>() => Err(sandbox.explain(error).await),
                done => done,
            };
            sandbox.stop().await;
            done
        };
        let done = doing.await;
        Asker::new(gate, notices).finish(&session)?;
        Self::end(&mut session, done)
    }

    pub fn begin<'a>(home: &'a Home, store: &'a Store, title: &str, backend: Backend) -> Result<Session<'a>> {
        let project = Project { root: home.data.clone(), directory: home.data.clone() };
        let mut session = Session::create(home, store, &project, title, Live::new(false, true))?;
        session.begin(backend, None, false).map(|()| session)
    }

    pub fn end<T>(session: &mut Session<'_>, done: Result<T>) -> Result<T> {
        session.keep(Checkpoint::default())?;
        let failure = |error| Ending::Failed(anyhow!(Report::of(error).summary()), status::FAILED);
        session.record(done.as_ref().err().map_or(Ending::Done, failure).event()).and(done)
    }
}
