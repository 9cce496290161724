//! The one gate: model calls, web tools and `curl` all pass its decision, its meter and its log.

mod denial;
mod keyring;
mod meter;
mod oauth;
mod questions;
mod subscription;
mod ticket;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use diagnostic::Report;
use secrecy::SecretString;
use store::audit::{self, Decision, Kind};
use store::{Scope, Session, Store};
use tokio::sync::{mpsc, watch};

pub use self::denial::Denial;
pub(crate) use self::keyring::Keyring;
pub(crate) use self::meter::Estimate;
pub use self::meter::{Cap, Caps, OverBudget};
pub use self::oauth::oauth_folder;
pub use self::subscription::Subscription;
pub(crate) use self::ticket::{Purpose, Ticket};
use crate::model::Tariffs;
use crate::policy::place::{Access, Act};
use crate::policy::{Mode, Policy, Verdict};
use crate::registries::Discovery;
use crate::upstream::Reach;
use crate::{Upstream, UpstreamSettings};

/// A sandbox must not fill the disk by being refused.
const LOGGED_DENIALS: usize = 10_000;
const LISTED_REMEDIES: usize = 20;
const URL_CHARACTERS: usize = 2000;
const NO_FORCED_CALLS: &str = "refuses forced tool calls";
const QUEUED_NOTICES: usize = 64;

/// Gives the new settings when their files have changed.
pub type Reload = Box<dyn FnMut(&Store) -> Option<Result<(Policy, UpstreamSettings)>> + Send>;

pub struct GateSettings {
    /// A connection of the gate's own.
    pub store: Store,
    pub session: Session,
    pub agent: String,
    pub policy: Policy,
    pub upstream: (Upstream, UpstreamSettings),
    pub reload: Reload,
    /// The values of the granted secrets. One that only lends the user's ssh set-up has none.
    pub secrets: Vec<(String, Option<SecretString>)>,
    pub caps: Caps,
    /// The sessions that name the same one share their cap.
    pub budget: String,
    pub tariffs: Tariffs,
    /// `None` with nobody there to ask.
    pub person: Option<Discovery>,
    /// The plugin whose gate it is. What the person has allowed the session does not count for it.
    pub plugin: Option<String>,
    /// Steading's own folders.
    pub data: PathBuf,
    pub settings_folder: PathBuf,
}

/// What the person should hear of while the session runs.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub enum Notice {
    Question(store::OpenQuestion),
    Warning(String),
}

/// Why the latest request for a model's reply got none.
#[derive(Debug, Clone, PartialEq)]
pub enum Setback {
    /// The provider's usage limit, with the wait that it stated.
    Limited(Option<std::time::Duration>),
    OverBudget(String),
}

#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    session: Session,
    agent: String,
    caps: Caps,
    budget: String,
    setback: watch::Sender<Option<Setback>>,
    keyring: Keyring,
    tariffs: Tariffs,
    person: Option<Discovery>,
    plugin: Option<String>,
    is_person_away: AtomicBool,
    data: PathBuf,
    settings_folder: PathBuf,
    /// Held while an OAuth token is being refreshed.
    refreshing: tokio::sync::Mutex<()>,
    notices: mpsc::Sender<Notice>,
    state: Mutex<State>,
}

struct State {
    store: Store,
    reload: Reload,
    /// From the files and flags.
    configured: Policy,
    /// With the person's answers too.
    policy: Arc<Policy>,
    /// The store's count of writes when the answers were last read.
    grants_as_of: Option<i64>,
    grants: Vec<store::Grant>,
    upstream: (Upstream, UpstreamSettings),
    questions: Vec<questions::Waiting>,
    last_usage: wire::conversation::Usage,
    denials: usize,
    remedies: Vec<String>,
}

/// A request that the rules admitted. Only the gate makes one, and only with one is there a [`Ticket`].
pub(crate) struct Admitted {
    pub(crate) access: Access,
    /// As the sandbox wrote it, for the log.
    query: Option<String>,
    reason: String,
    pub(crate) policy: Arc<Policy>,
    reach: Reach,
}

impl Gate {
    pub fn open(settings: GateSettings) -> Result<(Self, mpsc::Receiver<Notice>)> {
        let GateSettings {
            store,
            session,
            agent,
            policy,
            upstream,
            reload,
            secrets,
            caps,
            budget,
            tariffs,
            person,
            plugin,
            data,
            settings_folder,
        } = settings;
        let (notices, heard) = mpsc::channel(QUEUED_NOTICES);
        let state = State {
            store,
            reload,
            policy: Arc::new(policy.clone()),
            configured: policy,
            grants_as_of: None,
            grants: Vec::new(),
            upstream,
            questions: Vec::new(),
            last_usage: Default::default(),
            denials: 0,
            remedies: Vec::new(),
        };
        let keyring = Keyring::new(secrets)?;
        Ok((
            Self(Arc::new(Shared {
                session,
                agent,
                caps,
                budget,
                setback: Default::default(),
                keyring,
                tariffs,
                person,
                plugin,
                is_person_away: false.into(),
                data,
                settings_folder,
                refreshing: Default::default(),
                notices,
                state: Mutex::new(state),
            })),
            heard,
        ))
    }

    /// The rules in force now.
    pub fn policy(&self) -> Result<Arc<Policy>> {
        self.refresh(&mut self.state())
    }

    /// Whether any request of the sandbox's could get through.
    pub fn can_admit(&self) -> Result<bool> {
        let policy = self.policy()?;
        Ok(match policy.mode {
            Mode::None => false,
            Mode::Ask => self.0.person.is_some() || policy.rules().next().is_some(),
            Mode::Read | Mode::Open => true,
        })
    }

    /// Meanwhile, a request that would be asked about is denied.
    pub fn set_person_away(&self, is_away: bool) {
        self.0.is_person_away.store(is_away, Ordering::Relaxed);
    }

    pub fn placeholder(&self, secret: &str) -> Option<&str> {
        self.0.keyring.placeholder(secret)
    }

    /// The commands that would lift this session's denials, and answer its open questions.
    pub fn remedies(&self) -> Vec<String> {
        let mut state = self.state();
        let unanswered: Vec<_> = state.questions.iter().filter_map(questions::Waiting::remedy).collect();
        unanswered.into_iter().for_each(|remedy| state.note_remedy(remedy));
        state.remedies.clone()
    }

    fn session_account(&self) -> String {
        format!("session {}", self.0.budget)
    }

    pub fn spent(&self) -> Result<store::Spending> {
        self.state().store.spent(&self.session_account())
    }

    pub fn setbacks(&self) -> watch::Receiver<Option<Setback>> {
        self.0.setback.subscribe()
    }

    pub fn note_setback(&self, setback: Option<Setback>) {
        self.0.setback.send_replace(setback);
    }

    /// What the session's caps leave.
    pub fn unspent(&self) -> Result<Cap> {
        let (cap, spent) = (self.0.caps.session, self.spent()?);
        Ok(Cap {
            cost: (cap.cost - spent.cost).max(0.0),
            tokens: cap.tokens.saturating_sub(spent.tokens.unsigned_abs()),
        })
    }

    pub(crate) fn refuses_forced_calls(&self, model: &str) -> Result<bool> {
        self.state().store.has_quirk(model, NO_FORCED_CALLS)
    }

    pub(crate) fn note_refusal_of_forced_calls(&self, model: &str) -> Result<()> {
        self.state().store.note_quirk(model, NO_FORCED_CALLS)
    }

    pub fn scrub(&self, text: &mut String) {
        self.0.keyring.scrubber().scrub(text);
    }

    pub(crate) fn keyring(&self) -> &Keyring {
        &self.0.keyring
    }

    pub(crate) fn tariffs(&self) -> &Tariffs {
        &self.0.tariffs
    }

    pub(crate) fn upstream(&self) -> Upstream {
        self.state().upstream.0.clone()
    }

    /// Waits for the person where the rules say to ask. A denial is already logged.
    pub(crate) async fn admit(&self, access: Access, query: Option<&str>) -> Result<Admitted, Denial> {
        let mut admitted = Admitted {
            access,
            query: query.map(str::to_owned),
            reason: String::new(),
            policy: Arc::default(),
            reach: Reach::Public,
        };
        let decided = match self.decide(&mut admitted) {
            Ok(false) => self.ask(&mut admitted).await,
            decided => decided.map(drop),
        };
        match decided {
            Ok(()) => Ok(admitted),
            Err(denial) => Err(self.deny(&admitted, denial)),
        }
    }

    /// For the host's own requests to a place that the user configured, such as the model. They need no
    /// rule, and may go to a private address.
    pub(crate) fn admit_own(&self, access: Access, reason: &str) -> Result<Admitted, Denial> {
        let admitted = Admitted {
            access,
            query: None,
            reason: reason.into(),
            policy: self.policy()?,
            reach: Reach::Anywhere,
        };
        match admitted.policy.forbids(&admitted.access) {
            Some(denial) => Err(self.deny(&admitted, denial)),
            None => Ok(admitted),
        }
    }

    /// For a request that turned out to be wrong after its rule had matched.
    pub(crate) fn deny(&self, admitted: &Admitted, denial: Denial) -> Denial {
        self.log_denial(admitted.describe(), denial)
    }

    /// For a request too malformed to have a place.
    pub(crate) fn refuse(&self, method: &str, host: &str, url: &str, reason: &str) -> Denial {
        let cut = |text: &str, most| text.chars().take(most).collect();
        let request = audit::Request {
            method: cut(method, 20),
            url: cut(url, URL_CHARACTERS),
            host: cut(host, 300),
            ..blank_request()
        };
        self.log_denial(request, Denial::new(reason))
    }

    /// `Ok(false)` where the person must be asked.
    fn decide(&self, admitted: &mut Admitted) -> Result<bool, Denial> {
        let mut state = self.state();
        let policy = self.refresh(&mut state)?;
        match policy.decide(&admitted.access) {
            Verdict::Ask => return Ok(false),
            Verdict::Deny(denial) => return Err(denial),
            Verdict::Allow { reason, spends } => {
                if let Some(grant) = spends {
                    state.store.revoke(&Scope::Session(self.0.session.id.clone()), &grant)?;
                    state.grants_as_of = None;
                }
                admitted.reason = self.attributed(reason);
            }
        }
        admitted.reach =
            if policy.consents_to_private(&admitted.access) { Reach::Anywhere } else { Reach::Public };
        admitted.policy = policy;
        Ok(true)
    }

    /// A broken edit is reported once, and the old rules stay in force.
    fn refresh(&self, state: &mut State) -> Result<Arc<Policy>> {
        let reloaded = (state.reload)(&state.store).map(|settings| {
            let (policy, upstream) = settings?;
            if upstream != state.upstream.1 {
                state.upstream = (Upstream::new(&upstream)?, upstream);
            }
            state.configured = policy;
            anyhow::Ok(())
        });
        if let Some(Err(error)) = &reloaded {
            self.warn(format!("the old network rules stay in force: {}", Report::of(error).summary()));
        }
        let mut has_changed = reloaded.is_some();
        let writes = state.store.foreign_writes()?;
        if state.grants_as_of.replace(writes) != Some(writes) {
            let mut grants = self
                .0
                .session
                .scopes()
                .iter()
                .map(|scope| state.store.grants(scope))
                .collect::<Result<Vec<_>>>()?
                .concat();
            grants.retain(|grant| self.0.plugin.is_none() || grant.effect == store::Effect::Deny);
            has_changed |= grants != state.grants;
            state.grants = grants;
        }
        if has_changed {
            state.policy = Arc::new(state.configured.with_grants(&state.grants));
        }
        Ok(state.policy.clone())
    }

    fn attributed(&self, reason: String) -> String {
        match &self.0.plugin {
            Some(plugin) => format!("plugin {plugin}: {reason}"),
            None => reason,
        }
    }

    fn log_denial(&self, request: audit::Request, mut denial: Denial) -> Denial {
        denial.reason = self.attributed(denial.reason);
        if let Some((plugin, remedy)) = self.0.plugin.as_ref().zip(denial.remedy.as_mut()) {
            *remedy = remedy.replacen("steading allow", &format!("steading plugin allow {plugin}"), 1);
        }
        let mut state = self.state();
        let request = state.note_denial(request, &denial);
        if state.denials <= LOGGED_DENIALS {
            // It is denied whether or not that can be written down.
            let _ = state.store.audit(&self.0.session, &request);
        } else if state.denials == LOGGED_DENIALS + 1 {
            self.warn(format!(
                "more than {LOGGED_DENIALS} requests were denied; further denials are not logged"
            ));
        }
        denial
    }

    fn warn(&self, text: String) {
        let _ = self.0.notices.try_send(Notice::Warning(text));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn note_denial(&mut self, request: audit::Request, denial: &Denial) -> audit::Request {
        self.denials += 1;
        denial.remedy.iter().for_each(|remedy| self.note_remedy(remedy.clone()));
        let (reason, remedy) = (denial.reason.clone(), denial.remedy.clone());
        audit::Request { decision: Decision::Denied, reason, remedy, secrets: Vec::new(), ..request }
    }

    fn note_remedy(&mut self, remedy: String) {
        if self.remedies.len() < LISTED_REMEDIES && !self.remedies.contains(&remedy) {
            self.remedies.push(remedy);
        }
    }
}

impl Admitted {
    fn describe(&self) -> audit::Request {
        let query = self.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        audit::Request {
            method: self.access.method.clone(),
            url: (self.access.url() + &query).chars().take(URL_CHARACTERS).collect(),
            host: self.access.origin.authority(),
            kind: if self.access.act == Act::Read { Kind::Read } else { Kind::Write },
            reason: self.reason.clone(),
            ..blank_request()
        }
    }
}

fn blank_request() -> audit::Request {
    let (method, url, host, reason) = Default::default();
    audit::Request {
        method,
        url,
        host,
        kind: Kind::Read,
        decision: Decision::Allowed,
        reason,
        remedy: None,
        secrets: Vec::new(),
        detail: None,
    }
}
