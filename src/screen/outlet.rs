//! One of the outputs of the program that `exec` runs.

use std::io;

use memchr::memmem;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::{BOLD, DIM, PLAIN, Page, text};
use crate::asking::Sharing;

/// The terminal modes of a program that draws the whole screen, or edits a line: the alternate screen,
/// and bracketed paste.
const OWNING_MODES: [&[u8]; 3] = [b"1049", b"47", b"2004"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A file or a pipe.
    Raw,
    Attached,
    /// A terminal that the user did not attach, and that must not be sent control codes.
    Guarded,
    Json,
}

pub struct Outlet<W> {
    name: &'static str,
    /// `None` once its reader has gone.
    writer: Option<W>,
    kind: Kind,
    decoder: text::Decoder,
    modes: [bool; OWNING_MODES.len()],
}

impl<W: AsyncWrite + Unpin> Outlet<W> {
    pub fn new(name: &'static str, writer: W, kind: Kind) -> Self {
        Self { name, writer: Some(writer), kind, decoder: Default::default(), modes: Default::default() }
    }

    pub async fn write(&mut self, bytes: &[u8], sharing: &Sharing) -> io::Result<()> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        let prompt = sharing.prompt.borrow().clone();
        match (self.kind, prompt) {
            (Kind::Json, _) => {
                let event = serde_json::json!({ "type": "output", "stream": self.name, "text": self.decoder.decode(bytes) });
                Page::result().json(&event).and_then(Page::show).map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
            // The program must not redraw a question, or pose as one: the real prompt stays the last line.
            (Kind::Attached | Kind::Guarded, Some(prompt)) => {
                let mut page = Page::progress();
                page.erase_line();
                for line in text::uncoloured(&self.decoder.decode(bytes))
                    .lines()
                    .filter(|line| !line.trim().is_empty())
                {
                    page.put(DIM, "  │ ").line(PLAIN, line);
                }
                let _ = page.put(BOLD, &prompt).show();
            }
            (Kind::Guarded, None) => {
                writer
                    .write_all(text::visible(&text::uncoloured(&self.decoder.decode(bytes))).as_bytes())
                    .await?
            }
            (Kind::Attached, None) => {
                self.follow_modes(bytes, sharing);
                writer.write_all(bytes).await?;
            }
            (Kind::Raw, _) => writer.write_all(bytes).await?,
        }
        writer.flush().await?;
        self.writer = Some(writer);
        Ok(())
    }

    fn follow_modes(&mut self, bytes: &[u8], sharing: &Sharing) {
        const SWITCH: &[u8] = b"\x1b[?";
        for rest in memmem::find_iter(bytes, SWITCH).map(|at| &bytes[at + SWITCH.len()..]) {
            for (mode, is_on) in OWNING_MODES.iter().zip(&mut self.modes) {
                if let Some([letter @ (b'h' | b'l'), ..]) = rest.strip_prefix(*mode) {
                    *is_on = *letter == b'h';
                }
            }
            sharing.is_owned.set(self.modes.contains(&true));
        }
    }
}
