//! What a project's files ask of a loop, in either Ralph's layout. They are read on the host, so the agent cannot
//! lift its own limits.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use diagnostic::problem;
use workspace::Project;
use yaml_rust2::Yaml;

use super::plan;
use crate::config::Dollars;
use crate::{shell_file, yaml};

const PROMISE: &str = "LOOP_COMPLETE";
const ORCHESTRATOR_FILES: &[&str] = &["ralph.yml", "ralph.yaml"];
const PROMPTS: &[&str] = &[".ralph/PROMPT.md", "PROMPT.md"];
const RALPH_PLANS: &[&str] = &[".ralph/fix_plan.md", ".ralph/@fix_plan.md", "@fix_plan.md", "fix_plan.md"];
const OTHER_PLANS: &[&str] = &["IMPLEMENTATION_PLAN.md", "PLAN.md"];
const MACHINERY: [&str; 4] = ["hats", "hooks", "memories", "tasks"];

/// A limit of zero is none.
#[derive(Debug, Clone, PartialEq)]
pub struct Charter {
    pub prompt: String,
    /// From the loop's folder.
    pub plan: Option<String>,
    pub optional_sections: Vec<String>,
    /// The line that ends the work, beside or in place of a status block. With neither, any reply does.
    pub promise: Option<String>,
    pub takes_status: bool,
    pub agent: Option<String>,
    pub claude_model: Option<String>,
    pub tools: Option<String>,
    /// The ralph.yml that only the real ralph-orchestrator can run.
    pub machinery: Option<String>,
    /// For how long one conversation goes on from iteration to iteration.
    pub continuity: Duration,
    pub iterations: u32,
    pub runtime: Duration,
    pub cost: Option<Dollars>,
    pub timeout: Duration,
    pub pause: Duration,
    pub calls_per_hour: u32,
    pub tokens_per_hour: u32,
    pub breaker: Breaker,
    pub warnings: Vec<String>,
}

/// How many iterations in a row open it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Breaker {
    pub idle: u32,
    pub same_error: u32,
    pub failed: u32,
    pub denied: u32,
    pub cooldown: Duration,
}

/// One file's values by name.
struct Settings<'a> {
    file: &'a str,
    value: &'a dyn Fn(&str) -> Result<Option<String>>,
}

/// The nearest folder with a loop's files, from the user's up to the root.
pub fn folder(project: &Project) -> &Path {
    let has_files =
        |folder: &&Path| find(folder, &[&[".ralphrc"], ORCHESTRATOR_FILES, PROMPTS].concat()).is_some();
    let mut folders = project.directory.ancestors().take_while(|folder| folder.starts_with(&project.root));
    folders.find(has_files).unwrap_or(&project.directory)
}

/// The first of these that exists, as it is spelt there.
fn find(folder: &Path, names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| {
        let path = folder.join(name);
        let same =
            |entry: &std::ffi::OsString| path.file_name().is_some_and(|own| entry.eq_ignore_ascii_case(own));
        let respelt = || {
            let entry = path
                .parent()?
                .read_dir()
                .ok()?
                .flatten()
                .map(|entry| entry.file_name())
                .filter(same)
                .min()?;
            Path::new(name).with_file_name(entry).into_os_string().into_string().ok()
        };
        if path.exists() { Some((*name).to_owned()) } else { respelt() }
    })
}

impl Default for Charter {
    fn default() -> Self {
        Self {
            prompt: String::new(),
            plan: None,
            optional_sections: ["Optional", "Future", "Future Enhancements", "Nice to Have"]
                .map(Into::into)
                .into(),
            promise: Some(PROMISE.into()),
            takes_status: true,
            agent: None,
            claude_model: None,
            tools: None,
            machinery: None,
            continuity: Duration::ZERO,
            iterations: 100,
            runtime: Duration::ZERO,
            cost: None,
            timeout: Duration::ZERO,
            pause: Duration::ZERO,
            calls_per_hour: 0,
            tokens_per_hour: 0,
            breaker: Breaker { idle: 3, same_error: 5, failed: 0, denied: 2, cooldown: Duration::ZERO },
            warnings: Vec::new(),
        }
    }
}

impl Charter {
    /// From the project's `directory`. `task` takes the place of its prompt.
    pub fn read(project: &Project, task: Option<&str>) -> Result<Self> {
        let (folder, mut charter) = (&project.directory, Self::default());
        let is_ralph = find(folder, &[&[".ralphrc", PROMPTS[0]], RALPH_PLANS].concat()).is_some();
        let prompt_file = match find(folder, ORCHESTRATOR_FILES) {
            Some(file) => charter.take_orchestrator_s(project, &file)?,
            None if is_ralph => charter.take_ralph_s(project)?,
            None => find(folder, PROMPTS),
        };
        match (task, prompt_file) {
            (Some(task), _) => charter.prompt = task.to_owned(),
            (None, Some(file)) => {
                charter.prompt = project.read_text(&file)?.trim().to_owned();
                ensure!(!charter.prompt.is_empty(), "{file} is empty");
                let has_boxes = !plan::tasks(&charter.prompt, &charter.optional_sections).is_empty();
                charter.plan =
                    charter.plan.or(find(folder, OTHER_PLANS)).or((has_boxes && !is_ralph).then_some(file));
            }
            (None, None) if !charter.prompt.is_empty() || charter.machinery.is_some() => {}
            (None, None) => {
                let hint =
                    "say what to do, as in `steading loop TASK`, or write one with `steading loop --init`";
                return Err(problem("there is no PROMPT.md here", hint));
            }
        }
        Ok(charter)
    }

    /// These two return the prompt's file.
    fn take_ralph_s(&mut self, project: &Project) -> Result<Option<String>> {
        let (folder, file) = (&project.directory, find(&project.directory, &[".ralphrc"]));
        let text = file.as_ref().map(|file| project.read_text(file)).transpose()?;
        let (found, skipped) = shell_file::parse(&text.unwrap_or_default());
        let skipped = skipped
            .first()
            .map(|line| format!(".ralphrc is read and not run, so its line {line} has no effect"));
        self.warnings.extend(skipped);
        let value = |name: &str| match std::env::var(name) {
            Ok(value) if !value.is_empty() => Ok(Some(value)),
            _ => found.get(name).map(|(_, value)| value.clone()).transpose().map_err(anyhow::Error::msg),
        };
        let settings = Settings { file: ".ralphrc", value: &value };
        (self.promise, self.iterations) = (None, 0);
        (self.claude_model, self.tools) = (settings.text("CLAUDE_MODEL")?, settings.text("ALLOWED_TOOLS")?);
        self.calls_per_hour = settings.count("MAX_CALLS_PER_HOUR", 100)?;
        self.tokens_per_hour = settings.count("MAX_TOKENS_PER_HOUR", 0)?;
        self.timeout = settings.time("CLAUDE_TIMEOUT_MINUTES", 15.0, 60.0)?;
        if settings.switch("SESSION_CONTINUITY", true)? {
            self.continuity = settings.time("SESSION_EXPIRY_HOURS", 24.0, 3600.0)?;
        }
        let breaker = &mut self.breaker;
        breaker.idle = settings.count("CB_NO_PROGRESS_THRESHOLD", breaker.idle)?;
        breaker.same_error = settings.count("CB_SAME_ERROR_THRESHOLD", breaker.same_error)?;
        breaker.denied = settings.count("CB_PERMISSION_DENIAL_THRESHOLD", breaker.denied)?;
        if !settings.switch("CB_AUTO_RESET", false)? {
            breaker.cooldown = settings.time("CB_COOLDOWN_MINUTES", 30.0, 60.0)?;
        }
        if let Some(list) = settings.text("OPTIONAL_SECTIONS")? {
            self.optional_sections = list.split(',').map(str::to_owned).collect();
        }
        self.plan = settings.path("FIX_PLAN_FILE", folder, RALPH_PLANS)?;
        settings.path("PROMPT_FILE", folder, PROMPTS)
    }

    fn take_orchestrator_s(&mut self, project: &Project, file: &str) -> Result<Option<String>> {
        let document =
            yaml::load(&project.read_text(file)?).with_context(|| format!("{file} is not valid"))?;
        ensure!(matches!(document, Yaml::Hash(_) | Yaml::Null), "{file} holds no settings");
        // Each key has its present name, and perhaps that of the first version.
        let value = |names: &str| {
            let values = names.split(" or ").map(|name| name.split('.').fold(&document, yaml::field));
            let mut given = values.filter(|value| !matches!(value, Yaml::BadValue | Yaml::Null));
            given.next().map(|value| yaml::text(value).context("it is a list or a table")).transpose()
        };
        let settings = Settings { file, value: &value };
        self.takes_status = false;
        self.prompt = settings.text("event_loop.prompt")?.unwrap_or_default();
        self.promise =
            settings.text("event_loop.completion_promise or completion_promise")?.or(self.promise.take());
        self.agent = settings.text("cli.backend or agent")?.filter(|name| !name.eq_ignore_ascii_case("auto"));
        self.iterations = settings.count("event_loop.max_iterations or max_iterations", 100)?;
        self.runtime = settings.time("event_loop.max_runtime_seconds or max_runtime", 14400.0, 1.0)?;
        self.pause = settings.time("event_loop.cooldown_delay_seconds", 0.0, 1.0)?;
        self.cost = settings.parsed("event_loop.max_cost_usd or max_cost", "a number of dollars")?;
        let most = settings.count("event_loop.max_consecutive_failures", 5)?;
        self.breaker = Breaker { idle: most, same_error: 0, failed: most, ..self.breaker };
        let is_on = |name: &&str| match yaml::field(&document, name) {
            part @ Yaml::Hash(table) => {
                !table.is_empty() && yaml::field(part, "enabled").as_bool() != Some(false)
            }
            part => part.as_vec().is_some_and(|list| !list.is_empty()),
        };
        self.machinery = MACHINERY.iter().any(is_on).then(|| file.to_owned());
        self.plan = find(&project.directory, RALPH_PLANS);
        let prompt_file =
            settings.path("event_loop.prompt_file or prompt_file", &project.directory, &["PROMPT.md"]);
        if self.prompt.is_empty() { prompt_file } else { Ok(None) }
    }
}

impl Settings<'_> {
    fn explained<T>(&self, name: &str, result: Result<T>) -> Result<T> {
        let name = name.split(" or ").next().unwrap_or(name);
        result.with_context(|| format!("{name} in {} cannot be used", self.file))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let value = self.explained(name, (self.value)(name))?;
        Ok(value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()))
    }

    fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse =
            |text: String| text.to_lowercase().parse().map_err(|_| anyhow!("`{text:.60}` is not {expected}"));
        self.explained(name, self.text(name)?.map(parse).transpose())
    }

    fn count(&self, name: &str, default: u32) -> Result<u32> {
        Ok(self.parsed(name, "a whole number")?.unwrap_or(default))
    }

    fn switch(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.parsed(name, "true or false")?.unwrap_or(default))
    }

    /// `unit` is in seconds.
    fn time(&self, name: &str, default: f64, unit: f64) -> Result<Duration> {
        let seconds = self.parsed(name, "a number")?.unwrap_or(default) * unit;
        let time = Duration::try_from_secs_f64(seconds).ok().filter(|time| time.as_secs() <= u32::MAX.into());
        self.explained(name, time.context("it is negative, or too large"))
    }

    fn path(&self, name: &str, folder: &Path, usual: &[&str]) -> Result<Option<String>> {
        let Some(given) = self.text(name)? else { return Ok(find(folder, usual)) };
        // Ralph sets this variable before it reads the file.
        let below = format!(".ralph/{}", given.trim_start_matches('/'));
        let found = find(folder, &[&given, &below]).with_context(|| format!("there is no file {given}"));
        self.explained(name, found).map(Some)
    }
}
