//! The package registries that the user's own tools are set up for. No host is built in: each is learnt
//! from a tool's settings, or from the index that those name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use store::{Effect, Grant};
use tokio::sync::OnceCell;

use crate::Upstream;
use crate::policy::Rule;
use crate::policy::place::{Access, Origin};
use crate::upstream::{Reach, whole_body};

const TOOL_TIMEOUT: Duration = Duration::from_secs(10);
const INDEX_TIMEOUT: Duration = Duration::from_secs(5);
const INDEX_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tool {
    Apt,
    Cargo,
    Npm,
    Pip,
}

/// Asks the tools only when first needed, since they take a second to answer.
pub struct Discovery {
    home: PathBuf,
    indexes: OnceCell<Vec<(Tool, Uri)>>,
    downloads: OnceCell<Vec<Origin>>,
}

impl Discovery {
    pub fn new(home: PathBuf) -> Self {
        Self { home, indexes: OnceCell::new(), downloads: OnceCell::new() }
    }

    /// The one question for all registries, if `access` is to one of them.
    pub(crate) async fn offer_for(
        &self,
        access: &Access,
        upstream: &Upstream,
    ) -> Option<(String, Vec<Grant>)> {
        self.indexes()
            .await
            .iter()
            .find(|(_, index)| Origin::of(index).is_ok_and(|origin| origin == access.origin))?;
        let (hosts, grants) = self.grants(upstream).await;
        let covers = |grant: &Grant| grant.subject.parse().is_ok_and(|rule: Rule| rule.allows(access));
        grants.iter().any(covers).then(|| {
            (
                format!("reading from the package registries that your own tools use: {}", hosts.join(", ")),
                grants,
            )
        })
    }

    /// Those that the tools' settings name. Nothing is sent to them.
    pub async fn own_hosts(&self) -> Vec<crate::policy::Host> {
        self.indexes().await.iter().filter_map(|(_, index)| Some(Origin::of(index).ok()?.host)).collect()
    }

    /// The hosts, and the grants that open them for reading.
    pub async fn grants(&self, upstream: &Upstream) -> (Vec<String>, Vec<Grant>) {
        let indexes = self.indexes().await;
        let find = async || {
            join_all(indexes.iter().map(|(tool, index)| download_hosts(*tool, index, upstream)))
                .await
                .concat()
        };
        let downloads = self.downloads.get_or_init(find).await;
        let own: Vec<_> = indexes.iter().filter_map(|(_, index)| Origin::of(index).ok()).collect();

        let (mut hosts, mut grants) = (Vec::new(), Vec::new());
        for origin in own.iter().chain(downloads) {
            let read = Grant { effect: Effect::Allow, subject: format!("READ {origin}/**") };
            let is_private = upstream
                .checked_address(origin, Reach::Public)
                .await
                .is_err_and(|error| error.is::<crate::upstream::PrivateAddress>());
            // The user named their own mirror. An index cannot name a private host for them.
            if grants.contains(&read) || is_private && !own.iter().any(|index| index.host == origin.host) {
                continue;
            }
            hosts.push(origin.authority());
            grants.push(read);
            if is_private && matches!(origin.host, crate::policy::Host::Name(_)) {
                grants.push(Grant { effect: Effect::Private, subject: origin.host.to_string() });
            }
        }
        (hosts, grants)
    }

    async fn indexes(&self) -> &[(Tool, Uri)] {
        let discover = async || {
            let (apt, npm, pip) = tokio::join!(self.apt(), self.npm(), self.pip());
            let named = [(Tool::Apt, apt), (Tool::Cargo, self.cargo()), (Tool::Npm, npm), (Tool::Pip, pip)];
            let all: BTreeSet<_> = named
                .iter()
                .flat_map(|(tool, text)| urls_in(text).map(|url| (*tool, url.to_string())))
                .collect();
            all.into_iter().filter_map(|(tool, url)| Some((tool, url.parse().ok()?))).collect()
        };
        self.indexes.get_or_init(discover).await
    }

    async fn apt(&self) -> String {
        self.output("apt-get", &["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]).await
    }

    async fn npm(&self) -> String {
        let settings: Value = serde_json::from_str(&self.output("npm", &["config", "list", "--json"]).await)
            .unwrap_or_default();
        let registries = settings
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"));
        registries.filter_map(|(_, url)| url.as_str()).collect::<Vec<_>>().join(" ")
    }

    async fn pip(&self) -> String {
        let (help, settings) = tokio::join!(
            self.output("pip3", &["install", "--help"]),
            self.output("pip3", &["config", "list"])
        );
        // Only its help shows the index in force when none is set.
        let index = help
            .split_once("--index-url")
            .and_then(|(_, rest)| rest.split_once("(default")?.1.split(')').next())
            .unwrap_or_default();
        let others = settings
            .lines()
            .filter(|line| line.contains("extra-index-url"))
            .map(|line| line.replace("\\n", " "));
        others.chain([index.split_whitespace().collect()]).collect::<Vec<_>>().join(" ")
    }

    fn cargo(&self) -> String {
        let home = std::env::var_os("CARGO_HOME").map_or(self.home.join(".cargo"), PathBuf::from);
        let text =
            ["config.toml", "config"].iter().find_map(|name| std::fs::read_to_string(home.join(name)).ok());
        let config: toml::Table = text.and_then(|text| text.parse().ok()).unwrap_or_default();
        let named = [("source", "registry"), ("registries", "index")].into_iter().flat_map(|(table, key)| {
            let entries = config.get(table).and_then(toml::Value::as_table).into_iter().flatten();
            entries.filter_map(move |(_, entry)| Some(entry.get(key)?.as_str()?.to_owned()))
        });
        let mut urls: Vec<_> = named.collect();
        // No command names the default, but its cache is called after it.
        let is_replaced =
            config.get("source").is_some_and(|sources| sources.to_string().contains("replace-with"));
        let caches =
            home.join("registry/index").read_dir().into_iter().flatten().flatten().filter(|_| !is_replaced);
        for cache in caches.filter(|cache| cache.path().join("config.json").exists()) {
            let name = cache.file_name().to_string_lossy().into_owned();
            let host = name
                .rsplit_once('-')
                .map(|(host, _)| host)
                .filter(|host| !urls.iter().any(|url| url.contains(host)));
            urls.extend(host.map(|host| format!("https://{host}/")));
        }
        urls.join(" ")
    }

    /// In the home folder, so that no project's settings count.
    async fn output(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).current_dir(if self.home.is_dir() { &self.home } else { Path::new("/") });
        command
            .env("COLUMNS", "1000")
            .env("npm_config_update_notifier", "false")
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = tokio::time::timeout(TOOL_TIMEOUT, command.output()).await;
        output
            .ok()
            .and_then(Result::ok)
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
            .unwrap_or_default()
    }
}

/// Where the index says that its packages are, going by one that every such index has.
async fn download_hosts(tool: Tool, index: &Uri, upstream: &Upstream) -> Vec<Origin> {
    let (sample, mark) = match tool {
        Tool::Apt => return Vec::new(),
        Tool::Cargo => ("config.json", "\"dl\""),
        Tool::Npm => ("npm/latest", "\"tarball\""),
        Tool::Pip => ("pip/", "href="),
    };
    let fetch = async {
        let url = format!("{}/{sample}", index.to_string().trim_end_matches('/'));
        let request = Request::get(url)
            .header(header::ACCEPT, "text/html, application/json")
            .header(header::USER_AGENT, "steading");
        let response = upstream.send(request.body(whole_body("")).ok()?, Reach::Anywhere).await.ok()?;
        Some(Limited::new(response.into_body(), INDEX_BYTES).collect().await.ok()?.to_bytes())
    };
    let page = tokio::time::timeout(INDEX_TIMEOUT, fetch).await.ok().flatten().unwrap_or_default();
    let page = String::from_utf8_lossy(&page);
    let value = |rest: &str| urls_in(rest.split('"').nth(1)?).next();
    let mut origins: Vec<_> =
        page.split(mark).skip(1).filter_map(value).filter_map(|url| Origin::of(&url).ok()).collect();
    origins.dedup();
    origins
}

/// Without any user and password, or what follows a brace.
fn urls_in(text: &str) -> impl Iterator<Item = Uri> {
    text.split(|c: char| c.is_whitespace() || "'\"{".contains(c)).filter_map(|word| {
        let (before, rest) = word.split_once("://")?;
        let scheme = ["https", "http"].into_iter().find(|scheme| before.ends_with(scheme))?;
        let login = rest.split('/').next()?.rfind('@').map_or(0, |at| at + 1);
        format!("{scheme}://{}", &rest[login..]).parse().ok()
    })
}
