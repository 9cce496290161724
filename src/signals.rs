//! The signals that steading handles itself.

use std::future::poll_fn;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub const STOPPING: &[i32] = &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// From its creation on, these signals no longer end the process.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn catch(numbers: &[i32]) -> std::io::Result<Self> {
        let wanted = numbers.iter().filter(|&&number| number != libc::SIGHUP || !runs_under_nohup());
        wanted
            .map(|&number| Ok((number, signal(SignalKind::from_raw(number))?)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Ignores what comes within `pause`.
    pub async fn stopping_again(&mut self, pause: std::time::Duration) {
        let began = std::time::Instant::now();
        while began.elapsed() < pause {
            self.stopping().await;
        }
    }

    pub async fn stopping(&mut self) {
        while !STOPPING.contains(&self.next().await) {}
    }
}

fn runs_under_nohup() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
