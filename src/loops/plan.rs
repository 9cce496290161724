//! A plan's checkboxes, in the sandbox. A task leaves the plan only by being ticked.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use sandbox::{Sandbox, command_of};
use wire::frame::Channel;
use wire::process::Exit;

const MOST_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub struct Task {
    pub text: String,
    pub is_done: bool,
}

/// Those that must be ticked, so none below a heading that is one of `optional`.
pub fn tasks(plan: &str, optional: &[String]) -> Vec<Task> {
    // Indented, a list would be taken for code.
    let lines: Vec<_> =
        plan.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim_start).collect();
    let bare = |title: &str| title.trim_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
    let (mut tasks, mut optional_level, mut words, mut is_done) = (Vec::new(), None, String::new(), None);
    for event in Parser::new_ext(&lines.join("\n\n"), Options::ENABLE_TASKLISTS) {
        match event {
            Event::TaskListMarker(is_ticked) => is_done = Some(is_ticked),
            Event::Text(text) | Event::Code(text) => words += &text,
            Event::Start(Tag::Heading { .. } | Tag::Item) => words.clear(),
            Event::End(TagEnd::Heading(level)) if optional_level.is_none_or(|open| level <= open) => {
                optional_level = optional.iter().any(|name| bare(name) == bare(&words)).then_some(level);
            }
            Event::End(TagEnd::Item)
                if let Some(is_done) = is_done.take().filter(|_| optional_level.is_none()) =>
            {
                tasks.push(Task { text: words.trim().to_owned(), is_done });
            }
            _ => {}
        }
    }
    tasks
}

/// What `now` must become, if open tasks have gone from it. With as many tasks as before, they were only reworded.
pub fn mended(before: &str, now: &str, optional: &[String]) -> Option<String> {
    let (earlier, present) = (tasks(before, optional), tasks(now, optional));
    let is_lost =
        |task: &&Task| !task.is_done && !present.iter().any(|other| other.text.contains(&task.text));
    if present.len() >= earlier.len() {
        return None;
    }
    let lost: Vec<_> = earlier.iter().filter(is_lost).map(|task| format!("- [ ] {}\n", task.text)).collect();
    let longer = format!("{}\n\n# Still to do\n\n{}", now.trim_end(), lost.concat());
    let is_whole = !present.is_empty() && tasks(&longer, optional).len() == present.len() + lost.len();
    (!lost.is_empty()).then(|| if is_whole { longer } else { before.to_owned() })
}

/// `None` if it is no file.
pub async fn read(sandbox: &Sandbox, file: &Path) -> Result<Option<Vec<u8>>> {
    let (mut bytes, shown) = (Vec::new(), file.display());
    let hear = |channel, more: &[u8]| {
        bytes.extend(more.iter().filter(|_| channel == Channel::Output));
        ensure!(bytes.len() <= MOST_BYTES, "the plan, {shown}, is larger than 1 MiB");
        Ok(())
    };
    let words = ["/bin/sh", "-c", r#"[ -f "$0" ] && exec cat "$0""#, &file.to_string_lossy()];
    let exit = patiently(sandbox.run(words.map(str::to_owned).into(), hear)).await?;
    Ok((exit == Exit::Code(0)).then_some(bytes))
}

pub async fn write(sandbox: &Sandbox, file: &Path, text: &str) -> Result<()> {
    const SCRIPT: &str =
        r#"[ -f "$0" ] && [ -r "$0" ] && [ -w "$0" ] || rm -rf "$0"; mkdir -p "${0%/*}"; cat > "$0""#;
    let command = command_of(["/bin/sh", "-c", SCRIPT, &file.to_string_lossy()]);
    // If it fails, the plan is found wanting again.
    patiently(sandbox.run_fed(command, &mut text.as_bytes(), |_, _| Ok(()))).await.map(drop)
}

async fn patiently(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    tokio::time::timeout(wire::limits::CHECKPOINT_SILENCE, command)
        .await
        .context("the guest stopped answering")?
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAN: &str = "# Plan\n- [ ] one\n    * [X] `two`\n- [2026-01-29] a date\n- [a link](x)\n```\n- [ ] code\n```\n\
        <!-- a remark\n- [ ] hidden\n-->\n## ✨ optional:\n- [ ] perhaps\n### Deeper\n- [ ] later\n## Last\n\t1. [ ] three\n";

    fn optional() -> Vec<String> {
        vec![" Optional".into()]
    }

    #[test]
    fn only_real_boxes_outside_optional_sections_count_however_the_file_was_saved() {
        let expected = [("one", false), ("two", true), ("three", false)]
            .map(|(text, is_done)| Task { text: text.into(), is_done });
        for text in
            [PLAN.to_owned(), format!("\u{feff}{}", PLAN.replace('\n', "\r\n")), PLAN.replace('\n', "\r")]
        {
            assert_eq!(tasks(&text, &optional()), expected);
        }
    }

    #[test]
    fn an_open_task_cannot_be_dropped_moved_or_hidden() {
        let mend = |now: &str| mended(PLAN, now, &optional());
        let open = |now: &str| {
            tasks(&mend(now).unwrap(), &optional()).into_iter().filter(|task| !task.is_done).count()
        };
        assert_eq!(mend("- [x] one, with a note\n- [ ] three"), None);
        assert_eq!(mend("- [ ] 1\n- [ ] 2\n- [ ] 3"), None);
        assert_eq!(mend("").as_deref(), Some(PLAN));
        assert_eq!(open("- [x] one\n## Optional\n- [ ] three"), 1);
        assert_eq!(open("- [x] one\n```\n- [ ] three"), 2);
    }
}
