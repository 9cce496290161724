//! Text files as people and agents save them.

use std::io::{self, Error, Read};
use std::path::Path;

/// A wrong file cannot fill the memory.
pub fn read(file: &Path, mebibytes: usize) -> io::Result<String> {
    let (mut bytes, most) = (Vec::new(), mebibytes << 20);
    fs_err::File::open(file)?.take(most as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most {
        return Err(Error::other(format!("{} is larger than {mebibytes} MiB", file.display())));
    }
    String::from_utf8(bytes).map_err(|_| Error::other(format!("{} is not UTF-8 text", file.display())))
}

/// Without a byte-order mark, and with `\n` for every kind of line end.
pub fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
