//! `image pull`, by the OCI distribution specification. The login is the one that Docker or Podman keeps.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use diagnostic::problem;
use docker_credential::DockerCredential;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use oci_spec::distribution::Reference;
use ring::digest::{SHA256, digest};
use sandbox::Image;
use serde_json::Value;
use url::{Host, Url};

use crate::archive::{Config, Descriptor, INDEX_DEPTH, JSON_BYTES, Manifest, Sha256, parse};
use crate::download::{Wanted, hex};
use crate::{Downloads, Draft, Shelf};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const BODY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

struct Registry<'a> {
    downloads: &'a Downloads,
    reference: Reference,
    /// Of the repository.
    url: Url,
    login: Option<HeaderValue>,
}

impl Shelf {
    pub async fn pull(&self, name: &str, downloads: &Downloads) -> Result<Image> {
        let reference: Reference =
            name.parse().context("an image is named as [REGISTRY/]NAME[:TAG], in lower case")?;
        let url =
            Url::parse(&format!("https://{}/v2/{}/", reference.resolve_registry(), reference.repository()))?;
        let mut registry = Registry { downloads, reference, url, login: None };
        let (config, layers) = registry.manifest().await?;
        let key = config.digest.0.clone();
        if let Some(same) = self.with_key(&key) {
            return Ok(same);
        }
        let text = registry.document(&format!("blobs/sha256:{key}"), Some(&config.digest)).await?;
        let config: Config = parse(&text[..], "configuration")?;
        config.check(layers.len())?;
        let size = layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        ensure!(size <= Draft::MOST_BYTES, "it holds more than {} GiB", Draft::MOST_BYTES >> 30);

        let mut files = Vec::new();
        for (n, Descriptor { digest: Sha256(sha256), size, .. }) in layers.iter().enumerate() {
            let label = format!("Downloading layer {} of {}", n + 1, layers.len());
            let get = async |headers| registry.get(&format!("blobs/sha256:{sha256}"), headers).await;
            let file = downloads.fetch(Wanted { label: &label, sha256, most_bytes: *size }, get).await;
            files.push(file.with_context(|| format!("could not download layer {}", n + 1))?);
        }
        layers.iter().for_each(|layer| downloads.forget(&layer.digest.0));
        let mut draft = self.draft()?;
        config.unpack(files, &mut draft)?;
        self.keep(draft, name.to_owned(), key)
    }
}

impl Registry<'_> {
    /// The configuration and the layers for this machine.
    async fn manifest(&mut self) -> Result<(Descriptor, Vec<Descriptor>)> {
        // As for Docker, a registry on this machine needs no TLS.
        let is_local = match self.url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        if is_local
            && self
                .downloads
                .upstream
                .get(&self.url.join("/v2/")?, HeaderMap::new(), &self.url)
                .await
                .is_err()
        {
            let _ = self.url.set_scheme("http");
        }
        let mut pinned = self
            .reference
            .digest()
            .map(|digest| Sha256::try_from(digest.to_owned()))
            .transpose()
            .map_err(anyhow::Error::msg)?;
        for _ in 0..=INDEX_DEPTH {
            let tag = self.reference.tag().unwrap_or("latest").to_owned();
            let name = pinned.as_ref().map_or(tag, |Sha256(hash)| format!("sha256:{hash}"));
            let text = self.document(&format!("manifests/{name}"), pinned.as_ref()).await?;
            match parse::<Manifest>(&text[..], "manifest")? {
                Manifest { config: Some(config), layers, .. } => return Ok((config, layers)),
                list => pinned = Some(list.choose()?.digest.clone()),
            }
        }
        bail!("its lists of manifests nest too deep")
    }

    async fn document(&mut self, path: &str, expected: Option<&Sha256>) -> Result<Bytes> {
        let headers = HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        let response = self.get(path, headers).await?;
        let text = self.body(response).await?;
        ensure!(
            expected.is_none_or(|Sha256(hash)| *hash == hex(digest(&SHA256, &text))),
            "what the registry sent has the wrong checksum"
        );
        Ok(text)
    }

    /// Logs in when the registry asks, which it does again when a token runs out.
    async fn get(&mut self, path: &str, mut headers: HeaderMap) -> Result<Response<Incoming>> {
        let url = self.url.join(&format!("./{path}"))?;
        let mut has_logged_in = false;
        loop {
            self.login.clone().map(|login| headers.insert(header::AUTHORIZATION, login));
            let response = self.downloads.upstream.get(&url, headers.clone(), &self.url).await?;
            let challenge =
                response.headers().get(header::WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
            match challenge.filter(|_| response.status() == StatusCode::UNAUTHORIZED && !has_logged_in) {
                Some(challenge) => (self.login, has_logged_in) = (self.log_in(challenge).await?, true),
                None => return Ok(response),
            }
        }
    }

    async fn log_in(&self, challenge: &str) -> Result<Option<HeaderValue>> {
        let host = self.reference.resolve_registry();
        let basic = match docker_credential::get_credential(host)
            .or_else(|_| docker_credential::get_podman_credential(host))
        {
            Ok(DockerCredential::UsernamePassword(user, password)) => Some(HeaderValue::try_from(format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{password}"))
            ))?),
            _ => None,
        };
        let parameter = |name: &str| challenge.split_once(&format!("{name}=\""))?.1.split('"').next();
        let is_bearer = challenge.to_lowercase().starts_with("bearer");
        let Some(realm) = parameter("realm").filter(|_| is_bearer) else { return Ok(basic) };

        let mut realm = Url::parse(realm).context("the registry names no place to log in")?;
        let scope = format!("repository:{}:pull", self.reference.repository());
        realm
            .query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &scope);
        let headers = HeaderMap::from_iter(basic.map(|login| (header::AUTHORIZATION, login)));
        let text = self.body(self.downloads.upstream.get(&realm, headers, &self.url).await?).await?;
        let answer: Value = parse(&text[..], "token")?;
        let token = answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .context("the registry gave no token")?;
        Ok(Some(format!("Bearer {token}").try_into()?))
    }

    async fn body(&self, response: Response<Incoming>) -> Result<Bytes> {
        let (status, host) = (response.status(), self.reference.registry());
        let reading = Limited::new(response.into_body(), JSON_BYTES as usize).collect();
        let text = tokio::time::timeout(BODY_TIMEOUT, reading).await.context("the registry fell silent")?;
        let text =
            text.map_err(|error| anyhow!(error).context("could not read the registry's answer"))?.to_bytes();
        if status.is_success() {
            return Ok(text);
        }
        let answer: Value = serde_json::from_slice(&text).unwrap_or_default();
        let message = answer["errors"][0]["message"]
            .as_str()
            .map(|message| format!(": {message:.200}"))
            .unwrap_or_default();
        let hint = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => format!(
                "check the name; a private image needs `docker login {host}` or `podman login {host}`"
            ),
            StatusCode::NOT_FOUND => "check the image's name and tag".to_owned(),
            _ => "try again later".to_owned(),
        };
        Err(problem(format!("the registry answered {status}{message}"), hint))
    }
}
