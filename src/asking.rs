//! Puts the gate's questions to the person at this terminal.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use broker::{Gate, Notice};
use store::{Answer, Event, OpenQuestion};
use tokio::sync::mpsc;

use crate::person::Person;
use crate::screen::text::fitted;
use crate::screen::{self, BOLD, PLAIN, Page, YELLOW};
use crate::session::Session;
use crate::terminal::{Keyboard, RawMode};

const CHOICES: &str = "[o]nce [s]ession [p]roject [a]lways [n]o: ";
/// A question that the agent has moved on from comes back only once it waits again.
const QUIET_BEFORE_ASKING_AGAIN: Duration = Duration::from_millis(300);
const SETTLED_POLL: Duration = Duration::from_millis(50);
const FULL_SCREEN_POLL: Duration = Duration::from_millis(200);

/// What `exec` and the asker know of each other's use of the terminal.
#[derive(Default)]
pub struct Sharing {
    /// The last line of the question that is on the screen. While there is one, keys answer it.
    pub prompt: RefCell<Option<String>>,
    /// A program draws the whole screen, or edits a line, so there is no room to ask.
    pub is_owned: Cell<bool>,
    pub raw: RefCell<Option<RawMode>>,
}

pub struct Asker {
    /// `None` for a named sandbox, whose supervisor keeps the record.
    gate: Option<Gate>,
    pub sharing: Rc<Sharing>,
    notices: mpsc::Receiver<Notice>,
    early: Option<Notice>,
    pending: VecDeque<OpenQuestion>,
}

impl Asker {
    pub fn new(gate: Gate, notices: mpsc::Receiver<Notice>) -> Self {
        Self { gate: Some(gate), ..Self::of_supervisor(notices) }
    }

    pub fn of_supervisor(notices: mpsc::Receiver<Notice>) -> Self {
        Self { gate: None, sharing: Rc::default(), notices, early: None, pending: VecDeque::new() }
    }

    /// Runs beside other work, and can be dropped at any point: an open question is asked again next time.
    pub async fn attend(&mut self, session: &Session<'_>, person: &Person) -> Result<Infallible> {
        if !self.pending.is_empty() {
            tokio::time::sleep(QUIET_BEFORE_ASKING_AGAIN).await;
        }
        self.early.take().map_or(Ok(()), |notice| self.hear(notice, session))?;
        loop {
            while let Some(open) = self.pending.front() {
                let answer = tokio::select! {
                    biased;
                    () = until_settled(open, session) => None,
                    answer = self.ask(open, session, person) => Some(answer?),
                };
                answer.map_or(Ok(false), |answer| session.store.answer(open, answer))?;
                self.pending.pop_front();
            }
            match self.notices.recv().await {
                Some(notice) => self.hear(notice, session)?,
                None => std::future::pending().await,
            }
        }
    }

    /// Returns once there is something to attend to.
    pub async fn until_needed(&mut self) {
        self.early = self.notices.recv().await;
        if self.early.is_none() {
            std::future::pending().await
        }
    }

    /// Records what came too late to be attended to.
    pub fn finish(&mut self, session: &Session<'_>) -> Result<()> {
        while let Ok(notice) = self.notices.try_recv() {
            self.hear(notice, session)?;
        }
        match self.gate.iter().flat_map(Gate::remedies).collect::<Vec<_>>() {
            remedies if remedies.is_empty() => Ok(()),
            remedies => session.note(format!(
                "some requests were denied. To allow them, run in this project:\n{}",
                remedies.join("\n")
            )),
        }
    }

    fn hear(&mut self, notice: Notice, session: &Session<'_>) -> Result<()> {
        let _usual = self.sharing.raw.borrow().as_ref().map(RawMode::pause);
        match &notice {
            _ if self.gate.is_some() => record(&notice, session)?,
            Notice::Warning(text) => session.screen().fresh_line().warning(text).show()?,
            Notice::Question(_) => {}
        }
        if let Notice::Question(open) = notice {
            self.pending.push_back(open);
        }
        Ok(())
    }

    async fn ask(&self, open: &OpenQuestion, session: &Session<'_>, person: &Person) -> Result<Answer> {
        let answer = match person {
            Person::Watching | Person::Away => self.ask_at_terminal(open, session).await?,
            Person::Remote(talk) => talk.put(open).map(|()| None)?,
            Person::Chatting(desk) => {
                let prompt = introduce(open, session.screen().fresh_line())?;
                desk.reply(&prompt, |text| choice(text).is_some()).await.as_deref().and_then(choice)
            }
        };
        match answer {
            Some(answer) => Ok(answer),
            // The input has ended, but another terminal can still answer.
            None => std::future::pending().await,
        }
    }

    async fn ask_at_terminal(&self, open: &OpenQuestion, session: &Session<'_>) -> Result<Option<Answer>> {
        let sharing = &self.sharing;
        if sharing.is_owned.get() {
            let _usual = sharing.raw.borrow().as_ref().map(RawMode::pause);
            let text =
                format!("{} waits. Answer with `steading allow` in another terminal.", open.question.request);
            Page::progress().ring().line(PLAIN, "").labelled(YELLOW.bold(), "steading:", &text).show()?;
        }
        while sharing.is_owned.get() {
            tokio::time::sleep(FULL_SCREEN_POLL).await;
        }
        let _usual = sharing.raw.borrow().as_ref().map(RawMode::pause);
        session.screen().fresh_line().show()?;
        put(open, sharing).await
    }
}

pub fn record(notice: &Notice, session: &Session<'_>) -> Result<()> {
    match notice.clone() {
        Notice::Warning(text) => session.warn(text),
        Notice::Question(OpenQuestion { question: store::Question { request, meaning, .. }, .. }) => {
            session.log(Event::Permission { request, meaning }).map(drop)
        }
    }
}

/// Returns once it has been answered elsewhere, or the gate has withdrawn it.
async fn until_settled(open: &OpenQuestion, session: &Session<'_>) {
    while session.store.questions().map_or(true, |all| all.iter().any(|other| other.number == open.number)) {
        tokio::time::sleep(SETTLED_POLL).await;
    }
}

/// Takes the prompt off the screen when the question goes away unanswered.
struct Shown<'a>(&'a Sharing);

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        self.0.prompt.take();
        let _ = Page::progress().erase_line().show();
    }
}

/// `None` at the end of the input.
pub async fn put(open: &OpenQuestion, sharing: &Sharing) -> Result<Option<Answer>> {
    let mut keyboard = Keyboard::new()?;
    // What was typed before the question appeared was not meant for it.
    keyboard.discard();
    let mut page = Page::progress();
    page.line(PLAIN, "").erase_line();
    let prompt = introduce(open, page)?;
    let _shown = Shown(sharing);
    sharing.prompt.replace(Some(prompt.clone()));
    loop {
        Page::progress().put(BOLD, &prompt).show()?;
        let Some(line) = keyboard.line().await else { return Ok(None) };
        if let Some(answer) = choice(&line) {
            return Ok(Some(answer));
        }
    }
}

/// Shows the question, and returns its prompt.
fn introduce(open: &OpenQuestion, mut page: Page) -> Result<String> {
    let store::Question { request, meaning, .. } = &open.question;
    let text = format!("the sandbox wants {request}\nA yes allows {meaning}.");
    page.labelled(YELLOW.bold(), "question:", &text).show()?;
    // A program's output may come in between, so the last line says by itself what is asked.
    let room = screen::columns().saturating_sub(CHOICES.len() + 6).max(20);
    Ok(format!("{}? {CHOICES}", fitted(&request.replace("https://", ""), room)))
}

fn choice(text: &str) -> Option<Answer> {
    Some(match text.to_lowercase().as_str() {
        "o" | "once" => Answer::Once,
        "s" | "session" | "y" | "yes" => Answer::Session,
        "p" | "project" => Answer::Project,
        "a" | "always" => Answer::Always,
        "n" | "no" => Answer::No,
        _ => return None,
    })
}
