//! A loop's own events as text.

use store::{Event, Iteration};

use super::text::{clock, counted, dollars};
use super::{BOLD, CYAN, DIM, GREEN, PLAIN, Page, RED, YELLOW};

const LISTED_PROTECTED: usize = 20;

pub fn render<'a>(event: &Event, page: &'a mut Page) -> &'a mut Page {
    match event {
        Event::Loop { plan, check, protected, protected_count, .. } => {
            plan.iter().for_each(|plan| _ = page.labelled(BOLD, "plan:", plan));
            let Some(check) = check else { return page };
            let mut files = protected[..protected.len().min(LISTED_PROTECTED)].join(", ");
            if let Some(more @ 1..) = protected_count.checked_sub(LISTED_PROTECTED) {
                files += &format!(" and {more} more (`steading log --json` lists them)");
            }
            let files = if files.is_empty() { "none" } else { &files };
            page.labelled(BOLD, "check:", check).labelled(BOLD, "protected:", files)
        }
        Event::Iteration { number, .. } => {
            page.line(PLAIN, "").line(CYAN.bold(), &format!("iteration {number}"))
        }
        Event::IterationEnded(ended) => {
            page.line(if ended.has_progress { DIM } else { YELLOW }, &summary(ended));
            ended.failure.iter().fold(page, |page, failure| page.labelled(RED.bold(), "  failed:", failure))
        }
        Event::Check { passed: true, .. } => page.line(GREEN.bold(), "the check passed"),
        Event::Check { .. } => page.line(RED.bold(), "the check failed"),
        Event::Waiting { reason, until } => {
            page.labelled(YELLOW.bold(), &format!("waiting until {}:", clock(*until)), reason)
        }
        Event::SetAside => page.line(YELLOW, "the changes were set aside"),
        _ => page,
    }
}

/// Only what tells the attempts apart.
pub fn render_in_race<'a>(attempt: usize, event: &Event, page: &'a mut Page) -> &'a mut Page {
    let label = format!("#{attempt} ");
    match event {
        Event::Started { session, model: Some(model), .. } => {
            page.line(DIM, &format!("{label}session {session} · {model}"))
        }
        Event::Loop { .. } if attempt == 1 => render(event, page),
        Event::IterationEnded(_) | Event::Check { .. } | Event::Waiting { .. } => {
            render(event, page.put(CYAN.bold(), &label))
        }
        Event::Notice { text, warning: true } => page.put(CYAN.bold(), &label).warning(text),
        Event::Ended { reason: Some(reason), .. } => {
            page.put(CYAN.bold(), &label).labelled(YELLOW.bold(), "stopped:", reason)
        }
        _ => page,
    }
}

fn summary(ended: &Iteration) -> String {
    let parts = [
        Some(if ended.has_progress {
            format!("{} changed", counted(ended.files, "file"))
        } else {
            "no progress".into()
        }),
        (ended.tasks > 0)
            .then(|| format!("{} of {} done", ended.tasks - ended.open_tasks, counted(ended.tasks, "task"))),
        Some(format!("{} s", ended.milliseconds / 1000)),
        ended.total_cost.map(|cost| format!("{} so far", dollars(cost))),
    ];
    format!("iteration {}: {}", ended.number, parts.into_iter().flatten().collect::<Vec<_>>().join(" · "))
}
