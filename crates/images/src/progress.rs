//! Progress bars. Without a terminal, each is one line.

use std::io::{IsTerminal, Read, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// Its label is shown as it is, so it must not come from a server or a file.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn bytes(label: &str, total: Option<u64>) -> Self {
        match total {
            Some(total) => Self::new(
                label,
                ProgressBar::new(total),
                "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left",
            ),
            None => Self::new(label, ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
        }
    }

    pub fn waiting(label: &str) -> Self {
        Self::new(label, ProgressBar::no_length(), "{msg} {spinner} {elapsed}")
    }

    /// For a program that shows its own progress.
    pub fn announce(label: &str) {
        let _ = writeln!(std::io::stderr(), "{label}");
    }

    pub fn reach(&self, position: u64, total: Option<u64>) {
        self.0.set_position(position);
        total.into_iter().for_each(|total| self.0.set_length(total));
    }

    pub fn counting<R: Read>(&self, source: R) -> impl Read + use<R> {
        self.0.wrap_read(source)
    }

    fn new(label: &str, bar: ProgressBar, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = bar.with_style(style).with_message(label.to_owned());
        if std::io::stderr().is_terminal() {
            bar.enable_steady_tick(Duration::from_millis(100));
        } else {
            Self::announce(label);
        }
        Self(bar)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
