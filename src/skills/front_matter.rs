//! Reading a SKILL.md as people write it.

use anyhow::{Context, Result, anyhow, ensure};
use yaml_rust2::Yaml;

use super::{Place, Skill};
use crate::cli::Grants;
use crate::yaml::{field, load};

const NAME_CHARACTERS: usize = 64;
const DESCRIPTION_CHARACTERS: usize = 1024;

/// `folder` is the name where the file gives none.
pub(super) fn parse(text: &str, folder: &str, place: Place) -> Result<Skill> {
    let text = text_file::plain(text).trim_start().to_owned();
    let mut lines = text.lines();
    ensure!(
        lines.next().is_some_and(|line| line.trim() == "---"),
        "its SKILL.md does not start with front matter between `---` lines"
    );
    let head: Vec<_> = lines.by_ref().take_while(|line| line.trim_end() != "---").collect();
    let fields = load(&head.join("\n"))
        .or_else(|_| load(&head.iter().map(|line| quoted(line)).collect::<Vec<_>>().join("\n")))
        .context("its front matter cannot be read")?;

    let name = field(&fields, "name").as_str().unwrap_or(folder).trim().to_lowercase().replace(' ', "-");
    let is_name = (1..=NAME_CHARACTERS).contains(&name.chars().count())
        && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    ensure!(is_name, "its name must have up to {NAME_CHARACTERS} letters, digits and hyphens");
    let description = field(&fields, "description")
        .as_str()
        .unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    ensure!(!description.is_empty(), "it has no `description`");

    let list = |key| {
        items(field(field(&fields, "metadata"), key)).with_context(|| format!("its `{key}` is not text"))
    };
    let allow = list("steading-allow")?
        .into_iter()
        .map(|rule| rule.parse().map_err(|error| anyhow!("the rule {rule:?} cannot be used: {error}")));
    let needs = Grants {
        allow: allow.collect::<Result<_>>()?,
        secrets: list("steading-secrets")?.into_iter().map(str::to_owned).collect(),
    };
    let (description, body) =
        (description.chars().take(DESCRIPTION_CHARACTERS).collect(), lines.collect::<Vec<_>>().join("\n"));
    Ok(Skill { name, description, body: body.trim().to_owned(), needs, place })
}

/// The format allows only text there, but people write lists too.
fn items(value: &Yaml) -> Option<Vec<&str>> {
    match value {
        Yaml::String(text) => {
            Some(text.split([';', '\n']).map(str::trim).filter(|item| !item.is_empty()).collect())
        }
        Yaml::Array(list) => list.iter().map(Yaml::as_str).collect(),
        Yaml::BadValue | Yaml::Null => Some(Vec::new()),
        _ => None,
    }
}

/// YAML refuses a plain value that holds a colon, which many descriptions do. As a block it takes anything.
fn quoted(line: &str) -> String {
    match line.split_once(": ") {
        Some((key, value))
            if !line.starts_with(' ')
                && !value.trim_start().starts_with(['"', '\'', '|', '>'])
                && !value.trim().is_empty() =>
        {
            format!("{key}: >-\n {}", value.trim())
        }
        _ => line.to_owned(),
    }
}
