//! The tools that the host carries out, since they reach the person, the model or the user's skills.

use serde_json::json;
use wire::conversation::ToolSpec;

pub(super) fn ask() -> ToolSpec {
    ToolSpec::new(
        "ask",
        "Ask the user a question and wait. Work stops until they answer, so use it only for a decision or \
         fact that you cannot work out.",
        json!({ "question": { "type": "string" } }),
        &["question"],
    )
}

pub(super) fn plan() -> ToolSpec {
    ToolSpec::new(
        "plan",
        "State or revise your whole plan, as a Markdown checklist. Use it for work of many steps, and tick \
         them off as you go. The user sees it, and you never forget it.",
        json!({ "plan": { "type": "string" } }),
        &["plan"],
    )
}

pub(super) fn skill() -> ToolSpec {
    ToolSpec::new(
        "skill",
        "Load a skill's instructions. Do so before work that its description fits.",
        json!({ "name": { "type": "string" } }),
        &["name"],
    )
}

pub(super) fn subagent() -> ToolSpec {
    ToolSpec::new(
        "subagent",
        "Give a self-contained task to a helper, and get its short report. It knows nothing of this \
         conversation, and cannot ask. Several in one reply work at the same time. Use them for wide \
         searches and independent parts.",
        json!({
            "task": { "type": "string" },
            "tools": { "type": "array", "items": { "type": "string" }, "description": "Only these of your tools" },
            "worktree": { "type": "boolean", "description": "Its own copy of the repository, merged at its end. For helpers that edit at the same time" },
        }),
        &["task"],
    )
}
