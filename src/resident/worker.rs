//! The process that does an agent's turns: all chats at once, and each chat's letters in order. It ends when it has
//! been idle for long enough, or its input closes.

mod briefing;
mod commands;
mod mirror;
mod room;
mod talk;
mod tools;
mod turn;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit};
use store::OpenQuestion;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use wire::frame;

pub use self::commands::{Command, menu, parse};
pub use self::mirror::CONFLICT;
use self::room::Rooms;
pub use self::talk::{Talk, Thread};
use super::Agent;
use super::mail::{Kind, Letter, News, Order, Post};
use crate::screen::text::fenced;
use crate::screen::{PLAIN, Page};
use crate::signals::{STOPPING, Signals};

/// More wait. Each takes a stream of the link, and several descriptors.
const CHATS_AT_ONCE: usize = 200;
const DESCRIPTORS: u64 = 8192;
const SWEEP: Duration = Duration::from_secs(1);

struct Worker {
    agent: Agent,
    news: mpsc::UnboundedSender<News>,
    rooms: Rooms,
    /// The chats that are being answered, each with what stops its turn.
    busy: RefCell<HashMap<String, Rc<Notify>>>,
    is_closing: watch::Sender<bool>,
}

pub async fn run(agent: Agent) -> Result<()> {
    // The one before may still be saving its turns.
    let lock = fs_err::File::create(agent.state().join("worker"))?.into_file();
    lock.lock()?;
    let most = rustix::process::getrlimit(Resource::Nofile);
    let wanted = most.current.map(|current| current.max(DESCRIPTORS.min(most.maximum.unwrap_or(u64::MAX))));
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: wanted, ..most })?;
    agent.mailbox().drop_old_keys()?;
    mirror::remove_drafts(&agent.folder());

    let line = std::os::unix::net::UnixStream::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(fs_err::File::open("/dev/null")?.file())?;
    line.set_nonblocking(true)?;
    let ((mut input, mut output), (news, mut told)) =
        (tokio::net::UnixStream::from_std(line)?.into_split(), mpsc::unbounded_channel());
    let worker = &*Box::leak(Box::new(Worker {
        agent,
        news,
        rooms: Rooms::default(),
        busy: Default::default(),
        is_closing: Default::default(),
    }));
    let (mut signals, mut chats, has_mail) = (Signals::catch(STOPPING)?, JoinSet::new(), Notify::new());
    let hearing = async {
        while let Ok(order) = frame::receive(&mut input).await {
            match order {
                Order::Look => has_mail.notify_one(),
                Order::Stop(chat) => {
                    worker.busy.borrow().get(&chat).iter().for_each(|stop| stop.notify_one())
                }
            }
        }
    };
    let telling = async {
        while let Some(news) = told.recv().await
            && frame::send(&mut output, &news).await.is_ok()
        {}
    };
    let working = async {
        let mut sweeps = tokio::time::interval_at(tokio::time::Instant::now() + SWEEP, SWEEP);
        loop {
            for (chat, _) in agent.mailbox().waiting()? {
                if chats.len() < CHATS_AT_ONCE && !worker.busy.borrow().contains_key(&chat) {
                    worker.busy.borrow_mut().insert(chat.clone(), Rc::default());
                    chats.spawn_local(worker.attend(chat));
                }
            }
            tokio::select! {
                () = has_mail.notified() => {}
                Some(attended) = chats.join_next() => attended??,
                _ = sweeps.tick() => if worker.rooms.sweep(false).await && chats.is_empty() {
                    return anyhow::Ok(());
                }
            }
        }
    };
    let ended = tokio::select! {
        ended = working => ended,
        () = hearing => Ok(()),
        () = telling => Ok(()),
        () = signals.stopping() => Ok(()),
    };
    worker.is_closing.send_replace(true);
    chats.join_all().await;
    worker.rooms.sweep(true).await;
    ended
}

impl Worker {
    /// Does the chat's first letter that wakes the agent.
    async fn attend(&'static self, chat: String) -> Result<()> {
        let mut letters = self.agent.mailbox().letters::<Letter>(&chat)?;
        let first = letters.iter().position(|(_, letter)| letter.kind != Kind::Note);
        letters.truncate(first.map_or(0, |place| place + 1));
        if let Some((key, letter)) = letters.pop() {
            self.tell(News::Doing(chat.clone(), Some(String::new())));
            let stop = self.busy.borrow()[&chat].clone();
            let done = Box::pin(Talk::hold(self, chat.clone(), (key, letter), letters, stop)).await;
            self.tell(News::Doing(chat.clone(), None));
            done?;
        }
        self.busy.borrow_mut().remove(&chat);
        Ok(())
    }

    fn tell(&self, news: News) {
        let _ = self.news.send(news);
    }

    fn post(&self, chat: &str, post: &Post) -> Result<()> {
        self.agent.mailbox().put_post(chat, post)?;
        self.tell(News::Posted);
        Ok(())
    }

    /// To the owner, in `chat`.
    fn put(&self, open: &OpenQuestion, chat: &str) -> Result<()> {
        let (number, mark) = (open.number, self.agent.mark("question", &open.number.to_string()));
        if self.agent.store.bookmark::<bool>(&mark)?.is_some() {
            return Ok(());
        }
        self.agent.store.set_bookmark(&mark, &true)?;
        let asked =
            fenced(&format!("{:.600}\nA yes allows {:.600}.", open.question.request, open.question.meaning));
        let choices = [("Once", "once"), ("For now", "now"), ("Always", "always"), ("No", "no")];
        let buttons = choices.map(|(label, word)| (label.into(), format!("/permit {number} {word}"))).into();
        self.post(
            chat,
            &Post { buttons, ..Post::of(format!("My sandbox wants to make this request:\n{asked}")) },
        )
    }
}

/// The service keeps it.
fn log(text: &str) {
    let _ = Page::progress().line(PLAIN, text).show();
}
