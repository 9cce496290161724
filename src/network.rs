//! Puts a session's gate together from the config, the project's file, the flags and the stored secrets.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use broker::policy::{Host, Mode, Policy, Preset, Rule, SecretSettings};
use broker::registries::Discovery;
use broker::{Caps, Furnishing, Gate, GateSettings, Notice, Proxy, Upstream, UpstreamSettings};
use diagnostic::{Advise, did_you_mean, problem};
use sandbox::Spec;
use secrecy::SecretString;
use store::Store;
use tokio::sync::mpsc;
use wire::checkpoint::Stamp;

use crate::cli::Grants;
use crate::config::{Config, Dollars};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::project_file::{ProjectFile, Standing};
use crate::terminal;
use crate::vault::{Secrets, Vault};

/// The name under which the search engine's key is granted.
pub const SEARCH_SECRET: &str = "web-search";
pub const NEEDED_VARIABLES: &[&str] = &["HOME", "LANG", "PATH", "SHELL", "TERM", "USER"];
pub const DEFAULT_AGENT: &str = "default";

/// A gate before it has a session: everything is read and checked.
pub struct Wiring {
    inputs: Inputs,
    policy: Policy,
    upstream: (Upstream, UpstreamSettings),
    values: Vec<(String, Option<SecretString>)>,
    tariffs: broker::model::Tariffs,
    pub caps: Caps,
    /// The sessions that name the same one share their cap.
    pub budget: Option<String>,
    /// Whether anybody can ever be asked.
    pub has_person: bool,
}

/// What the rules are made from, again whenever one of their files changes.
struct Inputs {
    agent: String,
    config_file: PathBuf,
    /// Where its relative paths start.
    base: PathBuf,
    vault: Vault,
    root: PathBuf,
    /// The last version that was trusted stays in force: a sandbox could edit away the deny rules.
    project: ProjectFile,
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    /// A sandbox's placeholders are fixed at its start, so these are too.
    secrets: Vec<String>,
    searches: bool,
    awaits_plan: bool,
    is_offline: bool,
    /// The name of the plugin whose rules these are, and the hosts that may be private for it.
    plugin: Option<(String, Vec<Host>)>,
}

impl Wiring {
    pub fn new(
        home: &Home,
        config: &Config,
        root: &Path,
        project: &ProjectFile,
        flags: &Grants,
        searches: bool,
    ) -> Result<Self> {
        let mut secrets = [&flags.secrets[..], &project.secrets].concat();
        secrets.sort();
        secrets.dedup();
        let (agent, config_file) =
            config.resident.clone().unwrap_or((DEFAULT_AGENT.into(), home.config_file()));
        let (vault, allow) = (Vault::of(home), flags.allow.clone());
        let inputs = Inputs {
            agent,
            base: home.settings.clone(),
            config_file,
            vault,
            root: root.to_owned(),
            project: project.clone(),
            allow,
            deny: Vec::new(),
            secrets,
            searches,
            awaits_plan: false,
            is_offline: false,
            plugin: None,
        };
        let stored = inputs.stored()?;
        if let Some(unknown) =
            inputs.secrets.iter().find(|name| matches!(settings_of(name, config, &stored), Ok(None)))
        {
            let guess = did_you_mean(unknown, config.secrets.keys().chain(stored.keys()).map(String::as_str));
            return Err(problem(
                format!("there is no secret named `{unknown}`"),
                format!("{guess}`steading secret set {unknown}` stores one"),
            ));
        }
        let policy = inputs.policy(config, &stored)?;
        let value = |(name, secret): (&String, _)| {
            Ok((name.clone(), value_of(name, secret, config, &stored, &home.settings)?))
        };
        let values = policy.secrets.iter().map(value).collect::<Result<_>>()?;
        let settings = config.upstream(&home.settings);
        let (tariffs, caps) = (config.catalog(&home.settings).tariffs(), config.limits.caps());
        Ok(Self {
            inputs,
            policy,
            upstream: (Upstream::new(&settings)?, settings),
            values,
            tariffs,
            caps,
            budget: None,
            has_person: terminal::has_person() || config.resident.is_some(),
        })
    }

    /// For a visitor to a named sandbox, whose other requests pass that sandbox's own gate.
    pub fn for_model(home: &Home, config: &Config) -> Result<Self> {
        Self::new(home, config, &home.data, &Default::default(), &Default::default(), false)
            .map_err(bad_usage)
    }

    /// Of the config's rules, only those that deny hold for it. Nobody is asked.
    pub fn for_plugin(
        home: &Home,
        config: &Config,
        name: &str,
        grants: &Grants,
        private: Vec<Host>,
    ) -> Result<Self> {
        let mut wiring = Self::new(home, config, &home.data, &Default::default(), grants, false)?;
        (wiring.inputs.plugin, wiring.has_person) = (Some((name.to_owned(), private)), false);
        wiring.policy = wiring.inputs.policy(config, &wiring.inputs.stored()?)?;
        Ok(wiring)
    }

    /// Those that hold the secrets' placeholders.
    pub fn variables(&self) -> Vec<String> {
        self.policy.secrets.iter().map(|(name, secret)| secret.variable(name)).collect()
    }

    pub fn cap(&mut self, cost: Option<Dollars>) {
        self.caps.session.cost = cost.map_or(self.caps.session.cost, |Dollars(cost)| cost);
    }

    pub fn deny(&mut self, rules: &[Rule]) {
        self.inputs.deny.extend_from_slice(rules);
        self.policy.deny.extend_from_slice(rules);
    }

    pub fn go_offline(&mut self) {
        (self.inputs.is_offline, self.policy.mode) = (true, Mode::None);
    }

    pub fn forbid_writes(&mut self) {
        (self.inputs.awaits_plan, self.policy.awaits_plan) = (true, true);
    }

    pub fn open(self, home: &Home, session: &store::Session) -> Result<(Gate, mpsc::Receiver<Notice>)> {
        let Self { mut inputs, policy, upstream, values, tariffs, caps, budget, has_person } = self;
        let store = home.store()?;
        let (mut seen, agent) = (inputs.stamp(&store), inputs.agent.clone());
        let plugin = inputs.plugin.clone().map(|(name, _)| name);
        let reload = move |store: &Store| {
            let now = inputs.stamp(store);
            (std::mem::replace(&mut seen, now.clone()) != now).then(|| inputs.reload(store))
        };
        Gate::open(GateSettings {
            store,
            session: session.clone(),
            agent,
            policy,
            upstream,
            reload: Box::new(reload),
            secrets: values,
            caps,
            budget: budget.unwrap_or(session.id.clone()),
            tariffs,
            person: has_person.then(|| Discovery::new(home.account.home.clone())),
            plugin,
            data: home.data.clone(),
            settings_folder: home.settings.clone(),
        })
    }

    /// Also gives `spec` what a sandbox needs in order to use the gate.
    pub fn open_for(
        self,
        spec: &mut Spec,
        home: &Home,
        session: &store::Session,
    ) -> Result<(Proxy, Gate, mpsc::Receiver<Notice>)> {
        let (gate, notices) = self.open(home, session)?;
        let proxy = Proxy::new(gate.clone())?;
        let Furnishing { variables, forwarded, has_tunnels } = proxy.furnishing()?;
        let (certificate, is_sealed) = (proxy.certificate().to_owned(), !gate.can_admit()?);
        spec.network = sandbox::Network { certificate, has_tunnels, is_sealed, variables, forwarded };
        Ok((proxy, gate, notices))
    }
}

impl Inputs {
    fn stored(&self) -> Result<Secrets> {
        if self.secrets.is_empty() { Ok(Secrets::new()) } else { self.vault.read() }
    }

    fn policy(&self, config: &Config, stored: &Secrets) -> Result<Policy> {
        let (own, project) = (&config.network, &self.project.network);
        let mut policy = Policy::default();
        policy.mode = project.mode.filter(|_| own.mode != Mode::None).unwrap_or(own.mode);
        if self.is_offline {
            policy.mode = Mode::None;
        }
        policy.allow = [&own.allow[..], &project.allow, &self.allow].concat();
        check_plain_rules(&policy.allow)?;
        policy.awaits_plan = self.awaits_plan;
        policy.deny = [&own.deny[..], &project.deny, &self.deny].concat();
        policy.private = [&own.private[..], &project.private].concat();
        if let Some((_, private)) = &self.plugin {
            policy.mode = if own.mode == Mode::None { Mode::None } else { Mode::Ask };
            policy.allow = self.allow.clone();
            policy.private.extend_from_slice(private);
        }
        (policy.max_request_size, policy.max_response_size) = (own.max_request_size, own.max_response_size);
        for name in &self.secrets {
            let Some(secret) = settings_of(name, config, stored)? else { continue };
            ensure!(
                !secret.rules().iter().any(Rule::is_for_any_host),
                "the secret {name} has a rule for every host, which would give it away"
            );
            policy.secrets.insert(name.clone(), secret);
        }
        if let Some(search) = config.search().filter(|_| self.searches) {
            let (url, value) = (search.url()?, search.key());
            policy.private.extend(Host::of_url(&url));
            let allow = Some(vec![
                format!("READ {url}")
                    .parse()
                    .map_err(anyhow::Error::msg)
                    .context("search.url cannot be used")?,
            ]);
            policy
                .secrets
                .insert(SEARCH_SECRET.into(), SecretSettings { value, allow, ..SecretSettings::default() });
        }
        Ok(policy)
    }

    fn stamp(&self, store: &Store) -> ([Option<Stamp>; 3], Option<String>) {
        let files = [&self.config_file, &self.vault.file, &ProjectFile::path(&self.root)];
        let stamps = files.map(|file| file.metadata().ok().map(|metadata| Stamp::of(&metadata)));
        (stamps, stamps[2].and_then(|_| store.trusted(&self.root.to_string_lossy()).ok()?))
    }

    fn reload(&mut self, store: &Store) -> Result<(Policy, UpstreamSettings)> {
        match ProjectFile::standing(&self.root, store)? {
            Standing::Trusted(project) => self.project = *project,
            _ if store.trusted(&self.root.to_string_lossy())?.is_none() => {
                self.project = ProjectFile::default()
            }
            _ => {}
        }
        let config = Config::load(&self.config_file)?;
        Ok((self.policy(&config, &self.stored()?)?, config.upstream(&self.base)))
    }
}

/// The config's entry, filled in from the stored one, and then from a preset. `None` if there is none of them.
pub fn settings_of(name: &str, config: &Config, stored: &Secrets) -> Result<Option<SecretSettings>> {
    let own = [config.secrets.get(name), stored.get(name).map(|stored| &stored.settings)];
    let own = own.into_iter().flatten().cloned().reduce(SecretSettings::or);
    // A secret with rules of its own is not one of ours just because of its name.
    let by_name = Preset::named(name).filter(|_| own.as_ref().is_none_or(|own| own.allow.is_none()));
    let preset = own.as_ref().and_then(|own| own.preset).or(by_name).map(Preset::settings).transpose()?;
    let settings = own.into_iter().chain(preset).reduce(SecretSettings::or);
    match settings.as_ref().map(|settings| settings.variable(name)) {
        Some(variable) if NEEDED_VARIABLES.contains(&variable.as_str()) => Err(problem(
            format!("the placeholder of {name} would replace ${variable}"),
            "name another variable, with --env or `env`",
        )),
        _ => Ok(settings),
    }
}

/// Unless the config names a source, which is then used instead.
pub fn stored_value<'a>(name: &str, config: &Config, stored: &'a Secrets) -> Option<&'a str> {
    let is_in_config = config.secrets.get(name).is_some_and(|secret| secret.value.is_some());
    stored.get(name)?.value.as_deref().filter(|_| !is_in_config)
}

/// A secret's value, for the host itself.
pub fn own_use_of(home: &Home, config: &Config, name: &str) -> Result<SecretString> {
    let stored = Vault::of(home).read()?;
    let settings = settings_of(name, config, &stored)?.unwrap_or_default();
    value_of(name, &settings, config, &stored, &home.settings)?
        .with_context(|| format!("the secret {name} has no value"))
}

fn value_of(
    name: &str,
    secret: &SecretSettings,
    config: &Config,
    stored: &Secrets,
    base: &Path,
) -> Result<Option<SecretString>> {
    if secret.rules().is_empty() {
        let hint = format!(
            "say where it may go: `steading secret set {name} --allow 'GET https://HOST/**'`, or `allow` under [secrets.{name}]"
        );
        return Err(problem(format!("the secret {name} has no rules"), hint));
    }
    if let Some(value) = stored_value(name, config, stored) {
        return Ok(Some(value.into()));
    }
    let mut failures = Vec::new();
    for source in secret.sources() {
        match source.read(base) {
            Ok(value) => return Ok(Some(value)),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    if failures.is_empty() && (name == SEARCH_SECRET || secret.rules().iter().all(Rule::is_ssh)) {
        return Ok(None);
    }
    let cause =
        anyhow!(if failures.is_empty() { "it has no `value`".to_owned() } else { failures.join("; ") });
    Err(cause.context(format!("could not get the secret {name}")))
        .hint(format!("provide it, or store it with `steading secret set {name}`"))
}

/// For the rules that allow something without a secret.
pub fn check_plain_rules(rules: &[Rule]) -> Result<()> {
    rules.iter().find(|rule| rule.is_ssh()).map_or(Ok(()), |rule| {
        Err(problem(
            format!("\"{rule}\" needs a key, so it belongs to a secret"),
            format!("run `steading secret set NAME --allow '{rule}'`, and grant it with --secret NAME"),
        ))
    })
}
