//! Subagents: conversations of their own in the same sandbox, side by side. Each ends in one short report.

use anyhow::{Result, anyhow, bail};
use broker::Cap;
use broker::model::{Transcript, excerpt};
use diagnostic::Report;
use futures_util::StreamExt;
use serde::Deserialize;
use store::Event;
use tokio::sync::Mutex;
use wire::conversation::{Call, Task, ToolResult, Tools};
use wire::process::Exit;

use super::{Conversation, LinkLost, Mind, TurnEnd};
use crate::ending::Ending;

const AT_ONCE: usize = 8;
const REPORT_BYTES: usize = 8000;
const SCRIPT_OUTPUT_BYTES: usize = 2000;

/// The copy starts from the files as they are, committed or not. It prints the folder to work in.
const BRANCH_OFF: &str = r#"folder=$TMPDIR/steading/$1; below=$(git rev-parse --show-prefix); cd "./$(git rev-parse --show-cdup)"
mkdir -p "$folder"; cp "$(git rev-parse --git-path index)" "$folder.index" 2> /dev/null || :
tree=$(export GIT_INDEX_FILE="$folder.index"; git add --all && git write-tree); echo "$tree" > "$folder.base"
git worktree add --quiet --detach "$folder" "$(git commit-tree "$tree" -m 'Before the subagent')"; printf %s "$folder/$below""#;
const MERGE_BACK: &str = r#"folder=$TMPDIR/steading/$1; cd "./$(git rev-parse --show-cdup)"; git -C "$folder" add --all
git -C "$folder" diff-index --cached --patch --binary "$(cat "$folder.base")" > "$folder.patch"
if [ ! -s "$folder.patch" ]; then echo "It changed no file."
elif git apply --whitespace=nowarn "$folder.patch" 2>&1; then echo "Its changes are merged:"; git apply --stat "$folder.patch"
else echo "Its changes conflict with others, and are NOT merged. They are in $folder.patch"; fi
git worktree remove --force "$folder""#;

#[derive(Deserialize)]
struct Assignment {
    task: String,
    tools: Option<Vec<String>>,
    worktree: Option<bool>,
}

impl Conversation<'_> {
    pub(super) async fn delegate(&self, calls: &[Call]) -> Result<Vec<ToolResult>> {
        // The parent keeps a share too.
        let (unspent, shares) = (self.stage.running.gate.unspent()?, calls.len() as u64 + 1);
        let (share, git) =
            (Cap { cost: unspent.cost / shares as f64, tokens: unspent.tokens / shares }, Mutex::new(()));
        let report = async |call: &Call| match self.assign(call, share, &git).await {
            Err(error) if error.is::<LinkLost>() => Err(error),
            // A child's failure is its report, and no fault of the tool's.
            report => Ok(call
                .result(Ok::<_, String>(report.unwrap_or_else(|error| {
                    format!("The subagent failed: {}", Report::of(&error).summary())
                })))),
        };
        futures_util::stream::iter(calls)
            .map(report)
            .buffer_unordered(AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect()
    }

    /// `git` makes them take turns at the repository.
    async fn assign(&self, call: &Call, share: Cap, git: &Mutex<()>) -> Result<String> {
        let Assignment { task: text, tools, worktree } = call.parse().map_err(anyhow::Error::msg)?;
        let mut task = Task {
            tools: self.tools_for(tools)?,
            pinned: Vec::new(),
            is_subagent: true,
            ..self.task.clone()
        };
        let worktree = (worktree == Some(true)).then(|| format!("worktree-{:08x}", fastrand::u32(..)));
        if let Some(name) = &worktree {
            task.place.directory = self.script(BRANCH_OFF, name, git).await?;
        }
        let (settings, mut limits) = (self.stage.settings, self.limits);
        (limits.steps, limits.minutes) = (settings.subagent_steps, settings.subagent_minutes);
        let mut mind =
            Mind { window: self.mind.window, ..Mind::new(self.mind.model.sibling(), Transcript::default()) };
        let child = Conversation {
            aside: Some((&call.id, share)),
            ..Conversation::new(self.stage, &mut mind, task, limits)
        };
        child.log(Event::Message { text: text.clone(), steers: false })?;
        child.mind.transcript.say(text);
        let mut report = match Box::pin(child.take_turn()).await {
            Ok(TurnEnd::Done(report)) => Ok(excerpt(report.trim(), REPORT_BYTES)),
            Ok(TurnEnd::Stopped(Ending::Limit(reason))) => Err(anyhow!("it {reason}")),
            Ok(_) => Err(anyhow!("it was stopped")),
            Err(error) => Err(error),
        };
        if let Some(name) = &worktree {
            let merged = self.script(MERGE_BACK, name, git).await?;
            report =
                report.map(|report| format!("{report}\n\n{merged}")).map_err(|error| error.context(merged));
        }
        report
    }

    fn tools_for(&self, wanted: Option<Vec<String>>) -> Result<Tools> {
        let [ask, plan, subagent, send, react, schedule] = [false; 6];
        let inherited = Tools { ask, plan, subagent, send, react, schedule, ..self.task.tools };
        let Some(wanted) = wanted else { return Ok(inherited) };
        let mut tools = Tools::all(false);
        for name in wanted {
            match tools.switch(&name).filter(|_| inherited.has(&name)) {
                Some(switch) => *switch = true,
                None => bail!("a subagent cannot have the tool {name:?}"),
            }
        }
        Ok(tools)
    }

    async fn script(&self, script: &str, worktree: &str, git: &Mutex<()>) -> Result<String> {
        let (_turn, words) =
            (git.lock().await, ["/bin/sh", "-ec", script, "sh", worktree].map(str::to_owned).into());
        let (exit, said) = self.stage.running.sandbox.output(words, &mut tokio::io::empty()).await?;
        let said = excerpt(&said, SCRIPT_OUTPUT_BYTES);
        if exit == Exit::Code(0) {
            Ok(said)
        } else {
            bail!("its worktree failed, as it does without a git repository: {said}")
        }
    }
}
