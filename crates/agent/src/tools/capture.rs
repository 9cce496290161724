//! A command's output, in bounded memory: its start and end for the model, and more of it in a file.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use super::RESULT_BYTES;

const HEAD_BYTES: usize = RESULT_BYTES / 3;
/// Errors and summaries come last, so the end gets the larger share.
const TAIL_BYTES: usize = RESULT_BYTES - HEAD_BYTES;
pub(super) const SAVED_BYTES: u64 = 32 << 20;

pub(super) struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
    path: PathBuf,
    file: Saved,
}

enum Saved {
    NotNeeded,
    Open(File),
    Failed(std::io::Error),
}

impl Capture {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), total: 0, path, file: Saved::NotNeeded }
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        if self.total + bytes.len() as u64 > RESULT_BYTES as u64 {
            self.start_saving();
        }
        let room = SAVED_BYTES.saturating_sub(self.total).min(bytes.len() as u64);
        self.save(&bytes[..room as usize]);
        self.total += bytes.len() as u64;

        let (head, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(&rest[rest.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    pub(super) fn start_saving(&mut self) {
        if matches!(self.file, Saved::NotNeeded) {
            let created = self.path.parent().map_or(Ok(()), std::fs::create_dir_all);
            self.file =
                created.and_then(|()| File::create(&self.path)).map_or_else(Saved::Failed, Saved::Open);
            self.save(&self.kept());
        }
    }

    /// Writes to the file only, and past its limit.
    pub(super) fn save(&mut self, bytes: &[u8]) {
        if let Saved::Open(file) = &mut self.file
            && let Err(error) = file.write_all(bytes)
        {
            self.file = Saved::Failed(error);
        }
    }

    pub(super) fn text(&self) -> String {
        let kept = self.kept();
        let omitted = self.total - kept.len() as u64;
        if omitted == 0 {
            return readable(&kept);
        }
        let path = self.path.display();
        let whereabouts = match &self.file {
            Saved::Failed(error) => format!("It could not be saved: {error}"),
            _ if self.total > SAVED_BYTES => format!("The first {} MiB are in {path}", SAVED_BYTES >> 20),
            _ => format!("All of it is in {path}"),
        };
        let (head, tail) = kept.split_at(self.head.len());
        format!("{}\n[{omitted} bytes of output cut. {whereabouts}]\n{}", readable(head), readable(tail))
    }

    fn kept(&self) -> Vec<u8> {
        let (older, newer) = self.tail.as_slices();
        [&self.head, older, newer].concat()
    }
}

/// Binary output would cost the model thousands of tokens and tell it nothing.
pub(super) fn readable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let is_noise = |c: char| c == '\u{fffd}' || c.is_control() && !matches!(c, '\n' | '\r' | '\t' | '\x1b');
    let noise = text.chars().filter(|&c| is_noise(c)).count();
    if noise > 200 && noise > bytes.len() / 5 {
        // Programs often print text before or after the noise.
        let start = text.split(is_noise).next().unwrap_or_default();
        let end = text.rsplit(is_noise).next().unwrap_or_default();
        return format!("{start}[{} bytes of binary output]{end}", bytes.len() - start.len() - end.len());
    }
    text.replace('\0', "␀")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_is_cut_in_the_middle_and_saved_whole_under_any_chunking() {
        let output: String = (0..20_000).map(|n| format!("{n}\n")).collect();
        for chunk in [1, 999, RESULT_BYTES, 1 << 20] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("new/log");
            let mut capture = Capture::new(path.clone());
            output.as_bytes().chunks(chunk).for_each(|bytes| capture.push(bytes));
            let (head, tail) = (&output[..HEAD_BYTES], &output[output.len() - TAIL_BYTES..]);
            let cut = output.len() - RESULT_BYTES;
            let expected =
                format!("{head}\n[{cut} bytes of output cut. All of it is in {}]\n{tail}", path.display());
            assert!(
                capture.text() == expected && std::fs::read_to_string(path).unwrap() == output,
                "{chunk}"
            );
        }
    }

    #[test]
    fn binary_output_is_summarised_but_text_around_it_is_kept() {
        assert_eq!(
            readable(&[&b"start"[..], &[0; 5000], b"end"].concat()),
            "start[5000 bytes of binary output]end"
        );
        assert_eq!(readable(b"a\0b\xff"), "a␀b\u{fffd}");
    }
}
