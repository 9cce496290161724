//! Talking to a sandbox's supervisor. Each connection to its socket carries one call.

use std::path::PathBuf;

use anyhow::{Context, Result};
use broker::Notice;
use broker::policy::Rule;
use diagnostic::{Report, problem};
use sandbox::Sandbox;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use wire::frame;
use wire::link::{Link, Side};
use wire::process::Census;

use super::{Named, Port};
use crate::session::Setting;

/// It comes first, alone, so that any other version can refuse it.
pub(super) const VERSION: (&str, u32) = (env!("CARGO_PKG_VERSION"), wire::link::VERSION);
const QUEUED_NOTICES: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// Answered with a [`Setting`]. Then the connection is a link to the guest.
    Use(Visit),
    /// Answered with a [`Status`].
    Status,
    /// Copies the sandbox to this folder.
    Capture(PathBuf),
    /// Answered with those that could not be published.
    Publish(Vec<Port>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Visit {
    /// For the log.
    pub command: Option<Vec<String>>,
    /// Somebody can be asked.
    pub is_attended: bool,
    /// For as long as the visit lasts.
    pub allow: Vec<Rule>,
    /// A sandbox that was started only to be looked at will do.
    pub takes_brief: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub is_parked: bool,
    pub census: Census,
    pub ports: Vec<Port>,
}

pub struct Visiting {
    pub sandbox: Sandbox,
    pub setting: Setting,
    pub notices: mpsc::Receiver<Notice>,
}

impl Named<'_> {
    pub async fn visit(&self, visit: Visit) -> Result<Visiting> {
        let is_attended = visit.is_attended;
        let (setting, socket) = self.call(Call::Use(visit)).await?;
        let (link, mut incoming) =
            Link::connect(socket, Side::Host).await.context("its supervisor hung up")?;
        let (heard, notices) = mpsc::channel(QUEUED_NOTICES);
        if is_attended {
            tokio::spawn(async move {
                let Some(mut stream) = incoming.next().await else { return };
                while let Ok(notice) = frame::receive(&mut stream).await
                    && heard.send(notice).await.is_ok()
                {}
            });
        }
        Ok(Visiting { sandbox: Sandbox::elsewhere(link), setting, notices })
    }

    /// It does not wake one that is parked.
    pub async fn status(&self) -> Result<Status> {
        Ok(self.call(Call::Status).await?.0)
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<(T, UnixStream)> {
        let name = &self.name;
        let not_up = || {
            problem(format!("the sandbox {name} is not running"), format!("`steading up {name}` starts it"))
        };
        let mut socket = crate::background::connect(&self.folder()).await.ok_or_else(not_up)?;
        let asking = async {
            frame::send(&mut socket, &VERSION).await?;
            frame::send(&mut socket, &call).await?;
            frame::receive::<Result<T, Report>>(&mut socket).await
        };
        let answer = asking.await.map_err(|_| not_up())?;
        Ok((answer.map_err(Report::into_error)?, socket))
    }
}
