//! What the agent is told at the start of an iteration.

use super::charter::Charter;
use super::check::Check;
use super::plan::Task;
use super::signal;
use super::tally::Tally;
use crate::screen::text::{fenced, some_of};

pub fn message(
    charter: &Charter,
    tally: &Tally,
    tasks: &[Task],
    check: Option<&Check>,
    remarks: &[String],
) -> String {
    let mut lines = vec![format!(
        "This is iteration {} of a loop. Nobody can answer questions. The files hold the work so far.",
        tally.done + 1
    )];
    if let Some(plan) = &charter.plan {
        let open = tasks.iter().filter(|task| !task.is_done).count();
        let total = tasks.len();
        lines.push(format!("The plan is {plan}, where {open} of {total} tasks are open. Tick each that you finish, and remove none."));
    }
    lines.extend(remarks.iter().cloned());
    match &tally.latest {
        Some(latest) if let Some(failure) = &latest.failure => {
            lines.push(format!("The last iteration failed:\n{}", fenced(failure)))
        }
        Some(latest) if !latest.has_progress => lines.push("The last iteration changed nothing.".into()),
        _ => {}
    }
    match check {
        Some(check) => {
            lines.extend(
                tally
                    .complaint
                    .iter()
                    .map(|output| format!("The check failed. It printed:\n{}", fenced(output))),
            );
            lines.push(format!(
                "The work is done when `{}` passes in a fresh sandbox, which has your changes but none to ignored files.",
                check.command
            ));
            let protected = (!check.protected.is_empty()).then(|| some_of(&check.protected));
            lines.extend(protected.map(|files| format!("It has these as they were at the start: {files}")));
        }
        None => lines.push(signal::instruction(charter)),
    }
    format!("{}\n\n---\n{}", charter.prompt, lines.join("\n"))
}
