//! The watcher's own clone of a repository. Strangers and agents write its files, so git runs there with no hook,
//! no filter and none of the user's settings.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::ExposeSecret;
use url::Url;

use super::Watcher;

const TIMEOUT: std::time::Duration = std::time::Duration::from_mins(30);

pub struct Checkout {
    pub folder: PathBuf,
    url: Url,
    /// They go in variables, which other users cannot read.
    settings: Vec<(&'static str, String)>,
}

impl Checkout {
    pub async fn open(watcher: &Watcher<'_>, repository: &str, url: &str) -> Result<Self> {
        let (url, api): (Url, _) =
            (url.parse().context("GitHub gave no address to clone")?, &watcher.github.base);
        let is_same = url.host_str() == api.host_str()
            || url.host_str() == api.host_str().and_then(|host| host.strip_prefix("api."));
        ensure!(
            is_same && ["https", api.scheme()].contains(&url.scheme()),
            "the token is not for {}",
            url.authority()
        );
        let login =
            BASE64_STANDARD.encode(format!("x-access-token:{}", watcher.github.token.expose_secret()));
        let mut settings = vec![
            ("http.extraHeader", format!("Authorization: Basic {login}")),
            ("http.followRedirects", "false".into()),
            ("core.hooksPath", "/dev/null".into()),
            ("core.fsmonitor", "false".into()),
            ("gc.autoDetach", "false".into()),
            ("user.name", "steading".into()),
            ("user.email", "steading@localhost".into()),
        ];
        let upstream = watcher.home.config()?.upstream(&watcher.home.settings);
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        settings.extend(
            upstream
                .hosts
                .get(host)
                .map(|address| ("http.curloptResolve", format!("{host}:{port}:{address}"))),
        );
        if let Some(file) = upstream.extra_ca {
            settings.extend([
                ("http.sslCAInfo", file.display().to_string()),
                ("http.sslCAPath", "/etc/ssl/certs".into()),
            ]);
        }
        let checkout =
            Self { folder: super::folder(watcher.home).join("clones").join(repository), url, settings };
        fs_err::create_dir_all(&checkout.folder)?;
        // Only one watcher runs, so this is left from one that was killed.
        workspace::remove_tree(&checkout.folder.join(".git/index.lock"))?;
        checkout.git(&["init", "--quiet", "--template="]).await.map(|_| checkout)
    }

    /// Returns its commit.
    pub async fn fetch(&self, reference: &str) -> Result<String> {
        let name = format!(
            "refs/remotes/origin/{}",
            if reference.starts_with("refs/pull/") { "pull" } else { "base" }
        );
        self.git(&[
            "fetch",
            "--quiet",
            "--no-tags",
            "--",
            self.url.as_str(),
            &format!("+{reference}:{name}"),
        ])
        .await?;
        self.git(&["rev-parse", &name]).await
    }

    pub async fn go_to(&self, commit: &str) -> Result<()> {
        self.git(&["checkout", "--quiet", "--force", "-B", "work", commit]).await?;
        self.git(&["clean", "--quiet", "-xdff"]).await.map(drop)
    }

    /// Commits the files as they are, but for those in `left_out`. Returns the patch since `start`.
    pub async fn commit(&self, start: &str, message: &str, left_out: &[&str]) -> Result<String> {
        let excluded: Vec<_> = left_out.iter().map(|folder| format!(":(exclude){folder}")).collect();
        let words = ["add", "--all", "--", "."].into_iter().chain(excluded.iter().map(String::as_str));
        self.git(&words.collect::<Vec<_>>()).await?;
        if !self.git(&["diff", "--cached", "--name-only"]).await?.is_empty() {
            self.git(&["commit", "--quiet", "--message", message]).await?;
        }
        self.git(&["diff", start, "HEAD"]).await
    }

    /// Never by force.
    pub async fn push(&self, branch: &str) -> Result<()> {
        self.git(&["push", "--quiet", "--", self.url.as_str(), &format!("HEAD:refs/heads/{branch}")])
            .await
            .map(drop)
    }

    async fn git(&self, words: &[&str]) -> Result<String> {
        let mut git = tokio::process::Command::new("git");
        let own = std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GIT_") && name != "GIT_EXEC_PATH");
        own.for_each(|(name, _)| _ = git.env_remove(name));
        git.envs([
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
        ]);
        git.env("GIT_DIR", self.folder.join(".git")).env("GIT_CONFIG_COUNT", self.settings.len().to_string());
        for (place, (key, value)) in self.settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{place}"), key).env(format!("GIT_CONFIG_VALUE_{place}"), value);
        }
        let running =
            git.args(words).current_dir(&self.folder).stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(TIMEOUT, running)
            .await
            .context("git took too long")?
            .context("could not run git")?;
        ensure!(
            output.status.success(),
            "git {} failed: {:.500}",
            words[0],
            String::from_utf8_lossy(output.stderr.trim_ascii())
        );
        // A patch's last line can be a space.
        Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned())
    }
}
