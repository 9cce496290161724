//! Where what a person sends in `chat` waits: for the turn's next step, for its end, or for a question.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Instant;

use tokio::sync::{Notify, oneshot};

use crate::screen::panel::PROMPT;
use crate::screen::row::Row;
use crate::screen::{BOLD, Page, footer};
use crate::terminal;

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    Message(String),
    /// With its slash.
    Command(String),
}

#[derive(Default)]
pub struct Desk {
    /// The input is a script, whose lines are read one at a time, when one is wanted.
    pub is_scripted: bool,
    queue: RefCell<VecDeque<Input>>,
    /// The last is the one that is shown.
    questions: RefCell<Vec<Question>>,
    /// How many questions have been shown, or shown again.
    showings: Cell<u64>,
    has_left: Cell<bool>,
    arrival: Notify,
    wanted: Notify,
    busy: Notify,
    interruption: Notify,
}

struct Question {
    prompt: String,
    accepts: fn(&str) -> bool,
    answer: oneshot::Sender<String>,
}

impl Input {
    /// A path may start with a slash too.
    pub fn of(text: &str) -> Option<Self> {
        let (text, word) = (text.trim().to_owned(), text.split_whitespace().next()?);
        let is_command = word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
        Some(if is_command { Self::Command(text) } else { Self::Message(text) })
    }

    pub fn text(&self) -> &str {
        let (Self::Message(text) | Self::Command(text)) = self;
        text
    }
}

impl Desk {
    pub fn new(is_scripted: bool) -> Self {
        Self { is_scripted, ..Self::default() }
    }

    /// To be noted when the person starts to type, and given to [`Self::send`].
    pub fn showings(&self) -> u64 {
        self.showings.get()
    }

    /// What was begun before a question appeared was not meant for it.
    pub fn send(&self, input: Input, showings: u64) {
        let answers = |question: &mut Question| {
            showings == self.showings() && matches!(&input, Input::Message(text) if (question.accepts)(text))
        };
        let question = self.questions.borrow_mut().pop_if(answers);
        match question {
            Some(question) => drop(question.answer.send(self.echoed(input).text().to_owned())),
            None => self.queue.borrow_mut().push_back(input),
        }
        self.arrival.notify_one();
        self.show();
    }

    /// The latest input that nothing has taken yet, to be edited.
    pub fn take_back(&self) -> Option<Input> {
        let input = self.queue.borrow_mut().pop_back();
        self.show();
        input
    }

    pub fn interrupt(&self) {
        self.interruption.notify_waiters();
    }

    /// No more input comes.
    pub fn leave(&self) {
        self.has_left.set(true);
        self.give_up_questions();
        self.arrival.notify_one();
    }

    pub fn give_up_questions(&self) {
        self.questions.take();
    }

    /// The same, and what waits or runs is given up.
    pub fn hang_up(&self) {
        self.queue.take();
        self.interrupt();
        self.leave();
    }

    /// Shows that `work` goes on, and drops it if the person interrupts.
    pub async fn attend<T>(&self, doing: &'static str, work: impl Future<Output = T>) -> Option<T> {
        self.show_busy(Some((doing, Instant::now())));
        let done = tokio::select! {
            biased;
            () = self.until_interrupted() => None,
            done = work => Some(done),
        };
        self.show_busy(None);
        done
    }

    /// With what, and since when.
    pub fn show_busy(&self, busy: Option<(&'static str, Instant)>) {
        footer::set(|panel| {
            panel.doing = busy.map_or(panel.doing, |(doing, _)| doing);
            panel.busy_since = busy.map(|(_, since)| panel.busy_since.unwrap_or(since));
        });
        if busy.is_some() { self.busy.notify_one() } else { footer::redraw() }
    }

    pub async fn until_interrupted(&self) {
        self.interruption.notified().await;
    }

    pub async fn until_busy(&self) {
        self.busy.notified().await;
    }

    pub async fn until_wanted(&self) {
        self.wanted.notified().await;
    }

    /// `None` once the person has left.
    pub async fn next(&self) -> Option<Input> {
        if self.queue.borrow().is_empty() {
            self.wanted.notify_one();
        }
        loop {
            let input = self.queue.borrow_mut().pop_front();
            if input.is_some() || self.has_left.get() {
                return input.map(|input| self.echoed(input));
            }
            self.arrival.notified().await;
        }
    }

    /// The messages that wait, up to the first command.
    pub fn take_steering(&self) -> Vec<String> {
        let next = || self.queue.borrow_mut().pop_front_if(|input| matches!(input, Input::Message(_)));
        std::iter::from_fn(next).map(|input| self.echoed(input).text().to_owned()).collect()
    }

    /// The first message that `accepts` takes. `None` once the person has left.
    pub async fn reply(&self, prompt: &str, accepts: fn(&str) -> bool) -> Option<String> {
        if self.has_left.get() {
            return None;
        }
        // Declared first, so that it is dropped after the receiver.
        let _withdrawal = Withdrawal(self);
        let (answer, answered) = oneshot::channel();
        self.questions.borrow_mut().push(Question { prompt: prompt.to_owned(), accepts, answer });
        if !footer::exists() && terminal::has_person() {
            let _ = Page::progress().line(BOLD, prompt).show();
        }
        self.showings.update(|count| count + 1);
        self.wanted.notify_one();
        self.show();
        answered.await.ok()
    }

    fn echoed(&self, input: Input) -> Input {
        if footer::exists() {
            self.show();
            let _ = echo(input.text()).show();
        }
        input
    }

    fn show(&self) {
        footer::set(|panel| {
            panel.queued = self.queue.borrow().iter().map(|input| input.text().to_owned()).collect();
            panel.question = self.questions.borrow().last().map(|question| question.prompt.clone());
        });
        footer::redraw();
    }
}

/// Takes a question away that nobody waits for any more.
struct Withdrawal<'a>(&'a Desk);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.questions.borrow_mut().retain(|question| !question.answer.is_closed());
        self.0.showings.update(|count| count + 1);
        self.0.show();
    }
}

/// A person's words, as they stay on the screen.
pub fn echo(text: &str) -> Page {
    let (mut page, room) = (Page::progress(), crate::screen::columns().saturating_sub(3));
    page.rows(&[Row::default()]);
    for (number, row) in text.lines().flat_map(|line| Row::of(BOLD, line).wrapped(room)).enumerate() {
        page.rows(&[Row::of(BOLD, if number == 0 { PROMPT } else { "  " }).joined(&row)]);
    }
    page
}
