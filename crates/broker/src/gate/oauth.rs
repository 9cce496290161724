//! Secrets whose value is an OAuth refresh token (RFC 6749, section 6). A server may honour each one only
//! once, so processes take turns, and whoever refreshes saves the new pair before anyone uses it.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{SHA256, digest};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::form_urlencoded;

use super::{Gate, Purpose, Subscription};
use crate::policy::OAuth;
use crate::policy::place::Access;
use crate::upstream::whole_body;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const ANSWER_BYTES: usize = 256 << 10;
/// So that a token does not run out on its way to the server.
pub(super) const MARGIN: SignedDuration = SignedDuration::from_secs(60);

/// Where every process keeps the tokens that the secret `name` was exchanged for.
pub fn oauth_folder(data: &Path, name: &str) -> PathBuf {
    data.join("oauth").join(utf8_percent_encode(name, NON_ALPHANUMERIC).to_string())
}

#[derive(Serialize, Deserialize)]
pub(super) struct Tokens {
    pub(super) access: String,
    pub(super) refresh: String,
    pub(super) renew_at: Option<Timestamp>,
}

/// One chain of refresh tokens, from the one that the user gave.
struct Login {
    gate: Gate,
    name: String,
    settings: OAuth,
    first: SecretString,
    file: PathBuf,
    /// Set where the file is another program's.
    subscription: Option<Subscription>,
}

impl Gate {
    /// What the placeholder of `name` stands for now.
    pub(crate) async fn current_value(
        &self,
        name: &str,
        oauth: Option<&OAuth>,
    ) -> Result<Option<SecretString>> {
        let value = self.keyring().value(name).cloned();
        let (Some(first), Some(settings)) = (value.clone(), oauth.cloned()) else { return Ok(value) };
        let chain = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, first.expose_secret().as_bytes()));
        let file = oauth_folder(&self.0.data, name).join(chain);
        Login { gate: self.clone(), name: name.to_owned(), settings, first, file, subscription: None }
            .access()
            .await
            .map(Some)
    }

    pub(crate) async fn subscription_token(
        &self,
        name: &str,
        subscription: &Subscription,
    ) -> Result<SecretString> {
        let (settings, file, subscription) =
            (subscription.oauth.clone(), subscription.path(), Some(subscription.clone()));
        Login { gate: self.clone(), name: name.to_owned(), settings, first: "".into(), file, subscription }
            .access()
            .await
    }

    /// Call it before the process ends, so that no new refresh token is lost.
    pub async fn finish_refreshing(&self) {
        drop(self.0.refreshing.lock().await);
    }
}

impl Login {
    async fn access(self) -> Result<SecretString> {
        let gate = self.gate.clone();
        let tokens = match self.saved()? {
            Some(tokens) if self.is_good(&tokens) => tokens,
            // In a task of its own: a client that hangs up must not cost the new refresh token.
            _ => tokio::spawn(self.renew()).await??,
        };
        gate.keyring().learn([&tokens.access, &tokens.refresh])?;
        Ok(tokens.access.into())
    }

    fn saved(&self) -> Result<Option<Tokens>> {
        if let Some(subscription) = &self.subscription {
            return subscription.tokens().map(Some);
        }
        let text = match fs_err::read(&self.file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        serde_json::from_slice(&text).ok().with_context(|| format!("{} is damaged", self.file.display()))
    }

    fn is_good(&self, tokens: &Tokens) -> bool {
        tokens.renew_at.is_none_or(|time| Timestamp::now() < time)
            && !self.gate.keyring().was_rejected(&tokens.access)
    }

    async fn renew(self) -> Result<Tokens> {
        let _own_turn = self.gate.0.refreshing.lock().await;
        let folder = self.file.parent().context("the tokens have no folder")?;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let turn = fs_err::File::open(folder)?.into_file();
        let turn = tokio::task::spawn_blocking(move || turn.lock().map(|()| turn)).await??;
        let refresh = match self.saved()? {
            Some(tokens) if self.is_good(&tokens) => return Ok(tokens),
            Some(tokens) => tokens.refresh,
            None => self.first.expose_secret().to_owned(),
        };
        // Its room is taken first, so that a full disk does not spend the token.
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        rustix::fs::fallocate(&draft, rustix::fs::FallocateFlags::KEEP_SIZE, 0, 16 << 10)
            .or_else(|error| if error == rustix::io::Errno::OPNOTSUPP { Ok(()) } else { Err(error) })?;
        let tokens = self
            .exchange(refresh)
            .await
            .with_context(|| format!("could not refresh the login of {}", self.name))?;
        draft.write_all(&match &self.subscription {
            Some(subscription) => subscription.with(&tokens)?,
            None => serde_json::to_vec(&tokens)?,
        })?;
        draft.as_file().sync_data()?;
        draft.persist(&self.file)?;
        turn.sync_all()?;
        Ok(tokens)
    }

    async fn exchange(&self, refresh: String) -> Result<Tokens> {
        let request = self.request(&refresh)?;
        let admitted = self.gate.admit_own(Access::post(request.uri())?, "refreshes a token");
        let purpose = Purpose { secrets: vec![self.name.clone()], ..Purpose::default() };
        let ticket = admitted.and_then(|admitted| self.gate.issue(&admitted, purpose));
        let mut ticket = ticket.map_err(|denial| anyhow!(denial.reason))?;
        let asking = async {
            let (head, body) = ticket.send(request).await?.into_parts();
            let body = Limited::new(body, ANSWER_BYTES).collect().await.map_err(|error| anyhow!(error))?;
            anyhow::Ok((head.status, serde_json::from_slice::<Value>(&body.to_bytes()).unwrap_or_default()))
        };
        let (status, answer) =
            tokio::time::timeout(ANSWER_TIMEOUT, asking).await.context("no answer came")??;

        // Only the code: a description could quote a token, and this text goes to the sandbox.
        let is_code =
            |code: &&str| code.len() < 40 && code.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
        let code = answer["error"].as_str().filter(is_code).unwrap_or("no token");
        let refusal =
            || format!("the server answered {status} with {code}; the user may have to log in again");
        let access = answer["access_token"].as_str().with_context(refusal)?.to_owned();
        let seconds = &answer["expires_in"];
        let seconds =
            seconds.as_f64().or_else(|| seconds.as_str()?.parse().ok()).map(|seconds| seconds as i64);
        let usable =
            seconds.map(|seconds| SignedDuration::from_secs(seconds - MARGIN.as_secs().min(seconds / 2)));
        Ok(Tokens {
            access,
            refresh: answer["refresh_token"].as_str().map_or(refresh, str::to_owned),
            renew_at: usable.and_then(|usable| Timestamp::now().checked_add(usable).ok()),
        })
    }

    fn request(&self, refresh: &str) -> Result<Request<crate::upstream::Body>> {
        let OAuth { token_url, client_id, client_secret, scope, json } = &self.settings;
        let mut fields = vec![("grant_type", "refresh_token"), ("refresh_token", refresh)];
        fields.extend(scope.as_deref().map(|scope| ("scope", scope)));
        let mut request = Request::post(token_url)
            .header(
                header::CONTENT_TYPE,
                if *json { "application/json" } else { "application/x-www-form-urlencoded" },
            )
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, "steading");
        match client_secret.as_ref().and_then(|sources| sources.0.first()) {
            Some(source) => {
                let secret = source.read(&self.gate.0.settings_folder)?;
                let [id, secret] = [client_id, secret.expose_secret()]
                    .map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
                let login = BASE64_STANDARD.encode(format!("{id}:{secret}"));
                request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
            }
            None => fields.push(("client_id", client_id)),
        }
        let body = match json {
            true => Value::from_iter(fields).to_string(),
            false => form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish(),
        };
        request.body(whole_body(body)).context("oauth.token_url is not a URL")
    }
}
