//! How an agent says that the work is done. Only the end of its own reply counts.

use super::charter::Charter;

const OPENING: &str = "---RALPH_STATUS---";
const CLOSING: &str = "---END_RALPH_STATUS---";

pub fn is_given(reply: &str, charter: &Charter) -> bool {
    if charter.promise.is_none() && !charter.takes_status {
        return true;
    }
    let lines = |text: &str| -> Vec<String> {
        let kept = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("```"));
        kept.map(str::to_owned).collect()
    };
    let (reply, prompt) = (lines(reply), lines(&charter.prompt));
    let Some(last) = reply.last().filter(|_| prompt.len() < 2 || !reply.ends_with(&prompt)) else {
        return false;
    };
    if last != CLOSING || !charter.takes_status {
        return charter.promise.as_ref() == Some(last);
    }
    let Some(start) = reply.iter().rposition(|line| line == OPENING) else { return false };
    let value = |name: &str| {
        let mut pairs = reply[start..].iter().rev().filter_map(|line| line.split_once(':'));
        pairs
            .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
            .map(|(_, value)| value.trim().to_lowercase())
    };
    let status = value("STATUS").unwrap_or_default();
    value("EXIT_SIGNAL").map_or(status == "complete", |signal| signal == "true" && status != "blocked")
}

/// In one line, so that an echo of it is no signal.
pub fn instruction(charter: &Charter) -> String {
    match &charter.promise {
        Some(promise) => format!("Only when all is done, make {promise} the last line of your reply, alone."),
        None if !charter.takes_status => String::new(),
        None => format!(
            "Only when all is done, end your reply with these three lines: `{OPENING}`, `EXIT_SIGNAL: true`, `{CLOSING}`."
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_signal_at_the_end_counts() {
        let charter = Charter { prompt: "Work. Then print:\n\nLOOP_COMPLETE".into(), ..Charter::default() };
        let block = |lines: &str| format!("Did it.\r\n```\r\n{OPENING}\r\n{lines}\r\n{CLOSING}\r\n```\n");
        for (reply, expected) in [
            ("All done.\nLOOP_COMPLETE \n".into(), true),
            ("done".into(), false),
            ("I will print LOOP_COMPLETE".into(), false),
            ("LOOP_COMPLETE\nis what I will print later".into(), false),
            ("You said:\nWork. Then print:\nLOOP_COMPLETE".into(), false),
            (instruction(&charter), false),
            (block("STATUS: COMPLETE\nEXIT_SIGNAL: True"), true),
            (block("STATUS: COMPLETE"), true),
            (block("STATUS: COMPLETE\nEXIT_SIGNAL: false"), false),
            (block("STATUS: BLOCKED\nEXIT_SIGNAL: true"), false),
            (block("STATUS: IN_PROGRESS | COMPLETE | BLOCKED\nEXIT_SIGNAL: false | true"), false),
            (block("EXIT_SIGNAL: true") + &block("STATUS: IN_PROGRESS"), false),
            (block("EXIT_SIGNAL: true") + "is what I am to write at the end", false),
        ] {
            assert_eq!(is_given(&reply, &charter), expected, "{reply}");
        }
    }
}
