//! The one config file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use broker::model::{Catalog, Model, ModelSettings, ProviderSettings};
use broker::policy::{Host, Mode, Rule, SecretSettings, Size};
use broker::{Cap, Caps, Source, Sources, UpstreamSettings};
use diagnostic::{Advise, nearest};
use sandbox::Backend;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use wire::conversation::{SearchEngine, Tools};

use crate::mount::NamedMount;

const IDLE_MINUTES: f64 = 15.0;
const BRAVE_URL: &str = "https://api.search.brave.com/res/v1/web/search";
const BRAVE_VARIABLES: [&str; 2] = ["BRAVE_API_KEY", "BRAVE_SEARCH_API_KEY"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub model: Option<String>,
    pub providers: BTreeMap<String, ProviderSettings>,
    pub models: BTreeMap<String, ModelSettings>,
    pub approval: Option<Approval>,
    pub agent: AgentSettings,
    pub limits: Limits,
    pub tools: Tools,
    pub sandbox: Sandbox,
    pub vm: Vm,
    pub kubernetes: sandbox::pod::Settings,
    pub workspace: Workspace,
    pub network: Network,
    pub secrets: BTreeMap<String, SecretSettings>,
    search: Option<Search>,
    #[serde(rename = "loop")]
    pub loops: Loops,
    pub watch: crate::watcher::Settings,
    pub plugins: BTreeMap<crate::plugins::Name, crate::plugins::Settings>,
    pub hooks: Vec<crate::hooks::Hook>,
    #[serde(skip)]
    pub plugin_share: crate::plugins::Share,
    pub web: crate::web::Settings,
    /// For a resident agent: its name, and the file that has these settings with its own laid over them.
    #[serde(skip)]
    pub resident: Option<(String, PathBuf)>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Loops {
    pub check: Option<String>,
    pub protect: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    Auto,
    /// Nothing can be changed until the person has accepted a plan.
    Review,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentSettings {
    pub compact_at_percent: u8,
    pub forced_tool_use: bool,
    pub nudges: u32,
    pub failures_before_withdrawal: NonZeroU32,
    pub repeats_before_warning: NonZeroU32,
    pub subagent_steps: NonZeroU32,
    pub subagent_minutes: NonZeroU32,
    pub checkpoint_seconds: NonZeroU32,
}

impl Default for AgentSettings {
    fn default() -> Self {
        Self {
            compact_at_percent: 80,
            forced_tool_use: false,
            nudges: 2,
            failures_before_withdrawal: count(3),
            repeats_before_warning: count(3),
            subagent_steps: count(100),
            subagent_minutes: count(30),
            // With the time that one takes, none is more than a minute behind.
            checkpoint_seconds: count(40),
        }
    }
}

impl AgentSettings {
    pub fn checkpoint_period(&self) -> Duration {
        Duration::from_secs(self.checkpoint_seconds.get().into())
    }
}

pub fn count(count: u32) -> NonZeroU32 {
    NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN)
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub steps: NonZeroU32,
    pub minutes: NonZeroU32,
    /// These two are for each session.
    cost: Dollars,
    tokens: u64,
    agent: DailyLimits,
    day: DailyLimits,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DailyLimits {
    cost: Dollars,
    tokens: u64,
}

impl Default for Limits {
    fn default() -> Self {
        let daily = DailyLimits::default();
        Self {
            steps: count(1000),
            minutes: count(240),
            cost: Dollars(20.0),
            tokens: 50_000_000,
            agent: daily,
            day: daily,
        }
    }
}

impl Default for DailyLimits {
    fn default() -> Self {
        Self { cost: Dollars(100.0), tokens: 250_000_000 }
    }
}

impl Limits {
    pub fn caps(&self) -> Caps {
        let cap = |DailyLimits { cost: Dollars(cost), tokens }| Cap { cost, tokens };
        Caps {
            session: Cap { cost: self.cost.0, tokens: self.tokens },
            agent: cap(self.agent),
            day: cap(self.day),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub backend: Backend,
    pub mounts: Vec<NamedMount>,
    pub memory: Option<Size>,
    pub processes: Option<NonZeroU64>,
    pub image: Option<String>,
    pub cpus: Option<NonZeroU32>,
    pub disk: Option<Size>,
    pub packages: Vec<String>,
    idle_minutes: Option<f64>,
}

impl Sandbox {
    /// How long a named Firecracker sandbox is idle before it is parked, if it ever is.
    pub fn idle(&self) -> Option<Duration> {
        let minutes = self.idle_minutes.unwrap_or(IDLE_MINUTES);
        Duration::try_from_secs_f64(minutes * 60.0).ok().filter(|idle| !idle.is_zero())
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vm {
    pub firecracker: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
    pub release: images::firecracker::Release,
    pub snapshots: bool,
}

impl Default for Vm {
    fn default() -> Self {
        Self { firecracker: None, qemu: None, release: Default::default(), snapshots: true }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workspace {
    /// From a project's root.
    pub include: Vec<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub mode: Mode,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub private: Vec<Host>,
    pub max_request_size: Option<Size>,
    pub max_response_size: Option<Size>,
    extra_ca: Option<PathBuf>,
    hosts: BTreeMap<String, IpAddr>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Search {
    pub engine: SearchEngine,
    url: Option<String>,
    api_key: Option<Sources>,
}

impl Search {
    pub fn url(&self) -> Result<String> {
        match (self.engine, self.url.as_deref().map(|url| url.trim_end_matches('/'))) {
            (SearchEngine::Brave, url) => Ok(url.unwrap_or(BRAVE_URL).to_owned()),
            (SearchEngine::Searxng, Some(url)) => Ok(format!("{}/search", url.trim_end_matches("/search"))),
            (SearchEngine::Searxng, None) => {
                Err(anyhow!("[search] has no `url`")).hint("give the address of your SearXNG")
            }
        }
    }

    pub fn key(&self) -> Option<Sources> {
        let usual = || Sources(BRAVE_VARIABLES.map(|name| Source::Env(name.into())).into());
        self.api_key.clone().or((self.engine == SearchEngine::Brave).then(usual))
    }
}

impl Config {
    /// A missing file means the defaults.
    pub fn load(file: &Path) -> Result<Self> {
        match read(file) {
            Ok(text) => parse(&text, file),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && !file.is_symlink() => {
                Ok(Self::default())
            }
            Err(error) => Err(error)
                .with_context(|| format!("could not read {}", file.display()))
                .hint("it must be a file that you can read, saved as UTF-8"),
        }
    }

    pub fn model(&self, name: Option<&str>, base: &Path) -> Result<Model> {
        Model::open(name.or(self.model.as_deref()), &self.catalog(base))
    }

    /// Here and elsewhere, `base` is the config file's folder.
    pub fn catalog<'a>(&'a self, base: &'a Path) -> Catalog<'a> {
        Catalog { providers: &self.providers, models: &self.models, base }
    }

    pub fn upstream(&self, base: &Path) -> UpstreamSettings {
        let extra_ca = self.network.extra_ca.as_ref().map(|file| broker::configured_path(file, base));
        UpstreamSettings { extra_ca, hosts: self.network.hosts.clone() }
    }

    /// Only by the config's word: a search lets text out of the sandbox without any question.
    pub fn search(&self) -> Option<&Search> {
        self.search.as_ref().filter(|_| self.tools.web_search)
    }
}

/// A file of settings, or of a resident agent's instructions.
pub fn read(file: &Path) -> std::io::Result<String> {
    text_file::read(file, 4)
}

/// The page of the manual that describes this file. Only a recipe may have any name.
fn page_on(file: &Path) -> &'static str {
    match file.file_name().and_then(|name| name.to_str()) {
        _ if file.parent().is_some_and(|folder| folder.ends_with("vendors")) => "vendors",
        Some("config.toml") => "configuration",
        Some("agent.toml") => "residents",
        Some("steading.toml") => "network",
        _ => "images",
    }
}

/// Never quotes the line: it may hold a secret that was put there by mistake.
pub fn parse<T: DeserializeOwned>(text: &str, file: &Path) -> Result<T> {
    let error = match toml::from_str(text) {
        Ok(parsed) => return Ok(parsed),
        Err(error) => error,
    };
    let line =
        text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&b| b == b'\n').count() + 1;
    let message = error.message();
    // Serde lists the offending name, then the known ones, each in backticks.
    let mut names = message.split('`').skip(1).step_by(2);
    let unknown = [("unknown field", "key"), ("unknown variant", "value")]
        .into_iter()
        .find(|(start, _)| message.starts_with(start));
    let (cause, hint) = match (unknown, names.next()) {
        (Some((_, kind)), Some(typed)) => {
            let known: Vec<_> = names.collect();
            let guess = nearest(typed, known.iter().copied()).unwrap_or_default();
            (
                format!("unknown {kind} `{typed}`"),
                format!("did you mean `{guess}`? Known here: {}", known.join(", ")),
            )
        }
        _ => (message.to_owned(), format!("docs/{}.md describes every key", page_on(file))),
    };
    Err(anyhow!("line {line}: {cause}").context(format!("{} is not valid", file.display()))).hint(hint)
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Dollars(pub f64);

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        if amount.is_finite() && amount >= 0.0 {
            Ok(Self(amount))
        } else {
            Err("expected a number of dollars, such as 2.50")
        }
    }
}

impl FromStr for Dollars {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim_start_matches('$').parse().unwrap_or(f64::NAN).try_into()
    }
}

#[cfg(test)]
mod tests {
    use diagnostic::Report;

    use super::*;

    fn complaint(text: &str) -> String {
        let report = Report::of(&parse::<Config>(text, Path::new("config.toml")).unwrap_err());
        format!("{} | {}", report.causes.join(""), report.hint.unwrap())
    }

    #[test]
    fn an_unknown_name_gets_its_line_and_the_nearest_known_one() {
        for (text, start) in [
            ("modle = 'a/b'", "line 1: unknown key `modle` | did you mean `model`?"),
            (
                "\u{feff}\r\n[providers.x]\r\nBase_URL = ''",
                "line 3: unknown key `Base_URL` | did you mean `base_url`?",
            ),
            ("[providers.x]\napi = 'opnai'", "line 2: unknown value `opnai` | did you mean `openai`?"),
            ("[providers.x]\n\napi_key = { evn = 'K' }", "line 3: unknown key `evn` | did you mean `env`?"),
            (
                "[models.'a/b']\nprice = { input = 1, ouput = 2 }",
                "line 2: unknown key `ouput` | did you mean `output`?",
            ),
        ] {
            assert!(complaint(text).starts_with(start), "{}", complaint(text));
        }
    }

    #[test]
    fn a_key_that_was_pasted_into_the_file_is_not_repeated() {
        for value in ["'sk-hunter2'", "['sk-hunter2']", "{ env = 'sk-hunter2' }", "sk-hunter2"] {
            let complaint = complaint(&format!("[providers.x]\napi_key = {value}"));
            assert!(complaint.starts_with("line 2") && !complaint.contains("hunter2"), "{complaint}");
        }
    }
}
