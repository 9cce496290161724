//! `steading loop --init`

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use crate::ending::status;
use crate::screen::{DIM, PLAIN, Page};

const FILES: [(&str, &str); 4] = [
    (".ralphrc", include_str!("scaffold/ralphrc")),
    (".ralph/PROMPT.md", include_str!("scaffold/PROMPT.md")),
    (".ralph/fix_plan.md", include_str!("scaffold/fix_plan.md")),
    (".ralph/AGENT.md", include_str!("scaffold/AGENT.md")),
];

/// A file that is there already stays as it is.
pub fn write(goal: Option<&str>) -> Result<u8> {
    fs_err::create_dir_all(".ralph/specs")?;
    for (name, text) in FILES.iter().filter(|(name, _)| Path::new(name).symlink_metadata().is_err()) {
        let text = text.replace("{goal}", goal.unwrap_or("Finish the tasks in the plan."));
        fs_err::File::create_new(name)?.write_all(text.as_bytes())?;
        Page::result().line(PLAIN, name).show()?;
    }
    let advice = "List the tasks in .ralph/fix_plan.md. Then run `steading loop --check COMMAND`.";
    Page::progress().line(DIM, advice).show().map(|()| status::DONE)
}
