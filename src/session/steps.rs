//! Commands that steading itself runs in a sandbox, and that must succeed.

use anyhow::{Result, anyhow};
use sandbox::Sandbox;
use store::Event;
use wire::frame::Channel;
use wire::process::Exit;

use super::Session;
use crate::screen::text::uncoloured;
use crate::screen::{CYAN, DIM, Page};

const KEPT_OUTPUT_BYTES: usize = 2000;

#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub sandbox: &'a Sandbox,
    pub session: &'a Session<'a>,
    /// Otherwise the commands' output is shown only if they fail.
    pub is_shown: bool,
}

impl Steps<'_> {
    pub async fn step(self, title: &str, words: Vec<String>) -> Result<()> {
        self.attend(title, words, None).await
    }

    /// For one whose output is data.
    pub async fn run(
        self,
        title: &str,
        words: Vec<String>,
        mut output: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.attend(title, words, Some(&mut output)).await
    }

    async fn attend(self, title: &str, words: Vec<String>, mut data: Option<Sink<'_>>) -> Result<()> {
        self.session.log(Event::Command { arguments: vec![title.to_owned()] })?;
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
        match self.sandbox.run(words, hear).await? {
            Exit::Code(0) => Ok(()),
            exit => {
                let what = format!("`{title}` ended with {}", exit.status());
                Err(if end.is_empty() { anyhow!(what) } else { anyhow!(plain(&end)).context(what) })
            }
        }
    }
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

fn plain(output: &[u8]) -> String {
    uncoloured(&String::from_utf8_lossy(output))
}
