//! The log of a process that runs for weeks: its error output, and a file that is rotated.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::screen::text::visible;

const FILE_BYTES: u64 = 4 << 20;
const OLD_FILES: u32 = 3;

/// And whether each line is shown too.
static FILE: OnceLock<(PathBuf, bool)> = OnceLock::new();

pub fn keep_in(file: PathBuf, is_shown: bool) {
    FILE.get_or_init(|| (file, is_shown));
}

pub fn write(text: &str) {
    let Some((file, is_shown)) = FILE.get() else { return };
    let line = format!(
        "{} {:.2000}\n",
        jiff::ZonedDateTime::now().strftime("%F %T"),
        visible(text).replace('\n', " ")
    );
    if *is_shown {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    let _ = open(file, FILE_BYTES).and_then(|mut file| file.write_all(line.as_bytes()));
}

/// For a process whose error output is the file. Call it now and then.
pub fn send_errors_to(file: &Path) -> std::io::Result<()> {
    Ok(rustix::stdio::dup2_stderr(open(file, FILE_BYTES)?)?)
}

/// A new one, once it has grown to `most`.
fn open(file: &Path, most: u64) -> std::io::Result<std::fs::File> {
    if file.metadata().is_ok_and(|found| found.len() >= most) {
        let nth =
            |age: u32| if age == 0 { file.to_owned() } else { file.with_added_extension(age.to_string()) };
        (0..OLD_FILES).rev().for_each(|age| _ = std::fs::rename(nth(age), nth(age + 1)));
    }
    std::fs::File::options().append(true).create(true).open(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    #[test]
    fn only_the_latest_files_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..11 {
            write!(super::open(&folder.path().join("log"), 2).unwrap(), "{number:x}").unwrap();
        }
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        assert_eq!(["log", "log.1", "log.2", "log.3", "log.4"].map(read), ["a", "89", "67", "45", ""]);
    }
}
