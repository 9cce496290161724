//! `diff` and `apply`, by running those commands: they can start a sandbox, wait for a lock, and take long.

use std::process::Stdio;

use anyhow::{Context, anyhow};
use diagnostic::problem;
use serde::Deserialize;

use super::reply::{self, Failure, Reply};
use crate::background;
use crate::ending::status;
use crate::home::Home;

pub enum Action {
    Diff,
    Apply(Reviewed),
    Undo,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reviewed {
    /// One for each part of the diff.
    versions: Vec<String>,
}

pub async fn run(home: &Home, name: &str, action: Action) -> Reply {
    let mut command = tokio::process::Command::from(background::command(home, &[])?);
    match action {
        // An apply is never stopped halfway, even when nobody waits for it any more.
        Action::Diff => command.args(["diff", "--review"]).kill_on_drop(true),
        Action::Undo => command.args(["apply", "--undo"]),
        Action::Apply(Reviewed { versions }) => {
            if versions.is_empty()
                || !versions.iter().flat_map(|version| version.bytes()).all(|b| b.is_ascii_hexdigit())
            {
                return Err(Failure::invalid(anyhow!(
                    "`versions` must hold the version of each part of the diff"
                )));
            }
            command.arg("apply").args(versions.iter().map(|version| format!("--expect={version}")))
        }
    };
    command.args(["--json", "--", name]).current_dir("/").stdin(Stdio::null()).stderr(Stdio::piped());
    let output = command.output().await.context("could not run steading")?;
    let said = String::from_utf8_lossy(output.stderr.trim_ascii());
    match output.status.code().and_then(|code| u8::try_from(code).ok()) {
        Some(status::DONE) => {
            // Each line is one repository's JSON. Parsing megabytes here would hold up the chat channels.
            let (lines, remarks) = (String::from_utf8_lossy(&output.stdout), serde_json::Value::from(said));
            let parts = lines.trim_end().replace('\n', ",");
            Ok(reply::whole(reply::JSON, format!("{{\"parts\":[{parts}],\"remarks\":{remarks}}}\n")))
        }
        Some(status::BAD_USAGE) => Err(Failure::absent(reported(&said))),
        Some(status::FAILED) => Err(Failure::conflict(reported(&said))),
        _ => Err(anyhow!("the command ended with {}", output.status).into()),
    }
}

/// The error that a command has printed.
fn reported(said: &str) -> anyhow::Error {
    let said = said.strip_prefix("error: ").unwrap_or(said).replace("\n  cause:", ":");
    said.rsplit_once("\n  hint: ").map_or_else(|| anyhow!("{said}"), |(what, hint)| problem(what, hint))
}
