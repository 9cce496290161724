//! Git over SSH. The host's own ssh makes the connection and runs one of git's two services, so the
//! key stays here and the sandbox gets no shell.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Stdio;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::{HeaderMap, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustix::fs::MemfdFlags;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio_util::io::{InspectReader, InspectWriter};
use wire::limits::CHUNK_BYTES;
use wire::network::{GIT_PATH, GIT_PROTOCOL, GIT_SERVICE, GIT_USER};

use super::exchange::governing;
use super::push::Updates;
use super::{denied, failed};
use crate::gate::{Purpose, Ticket};
use crate::policy::SecretSettings;
use crate::policy::place::{Access, Act, Origin, UrlPath};
use crate::policy::rule::is_plain_word;
use crate::upstream::Body;
use crate::{Denial, Gate};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const ERROR_BYTES: u64 = 4096;
/// No prompts, no unknown hosts, and nothing of the user's lent to the server.
const OPTIONS: &[&str] = &[
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RequestTTY=no",
    "ControlPath=none",
];

struct Call<'a> {
    service: &'a str,
    user: &'a str,
    path: &'a str,
    wants_version_2: bool,
}

/// Returns once the server has spoken, and relays in the background.
pub(super) async fn open(
    gate: &Gate,
    origin: Origin,
    headers: &HeaderMap,
    client: OnUpgrade,
) -> Result<(), Response<Body>> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let call = Call {
        service: header(GIT_SERVICE),
        user: header(GIT_USER),
        path: header(GIT_PATH),
        wants_version_2: header(GIT_PROTOCOL) == "version=2",
    };
    let access = call
        .access(&origin)
        .map_err(|reason| denied(gate.refuse("GET", &origin.authority(), &origin.to_string(), reason)))?;
    let admitted = gate.admit(access, None).await.map_err(denied)?;
    let is_for_user = |(_, secret): &(_, &SecretSettings)| {
        secret
            .rules()
            .iter()
            .any(|rule| rule.allows(&admitted.access) && rule.user.as_deref().unwrap_or("git") == call.user)
    };
    let Some((name, secret)) = governing(&admitted).into_iter().find(is_for_user) else {
        return Err(denied(
            gate.deny(&admitted, Denial::new(format!("no rule is for the user `{}`", call.user))),
        ));
    };

    let mut ticket = gate
        .issue(&admitted, Purpose { secrets: vec![name.clone()], ..Purpose::default() })
        .map_err(denied)?;
    let login =
        tokio::time::timeout(LOGIN_TIMEOUT, call.log_in(&origin, gate.keyring().value(name), &mut ticket))
            .await;
    let (child, output) =
        login.context("ssh timed out").flatten().map_err(|error| failed(&mut ticket, &error))?;
    let pusher = (admitted.access.act == Act::Write).then(|| (name.clone(), secret.clone()));
    tokio::spawn(async move {
        if let Err(error) = relay(client, child, output, pusher, &mut ticket).await {
            ticket.fail(&error);
        }
    });
    Ok(())
}

impl Call<'_> {
    fn access(&self, origin: &Origin) -> Result<Access, &'static str> {
        let (method, act) = match self.service {
            "git-upload-pack" => ("GET", Act::Read),
            "git-receive-pack" => ("POST", Act::Write),
            _ => return Err("only git's fetch and push go over SSH"),
        };
        if !is_plain_word(self.path) || !is_plain_word(self.user) {
            return Err("the user or the repository's path has an unusual character in it");
        }
        let path = UrlPath::parse(&format!("/{}", self.path.strip_prefix('/').unwrap_or(self.path)))?;
        Ok(Access { method: method.into(), origin: origin.clone(), path, act })
    }

    /// Without a key of its own, a secret lends the user's agent and keys.
    async fn log_in(
        &self,
        origin: &Origin,
        key: Option<&SecretString>,
        ticket: &mut Ticket,
    ) -> Result<(Child, BufReader<ChildStdout>)> {
        let host = origin.host.bare();
        let alias = if origin.port == 22 { host.clone() } else { format!("[{host}]:{}", origin.port) };
        let mut options: Vec<String> = OPTIONS.iter().map(|&option| option.to_owned()).collect();
        options.extend([
            format!("HostName={}", ticket.checked_address().await?),
            format!("HostKeyAlias={alias}"),
        ]);
        options.extend(
            std::env::home_dir()
                .map(|home| format!("UserKnownHostsFile=\"{}/.ssh/known_hosts\"", home.display())),
        );
        options.extend(self.wants_version_2.then(|| "SetEnv=GIT_PROTOCOL=version=2".to_owned()));
        let key = key.map(key_file).transpose()?;
        if let Some(file) = &key {
            options.extend([
                format!("IdentityFile=/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()),
                "IdentitiesOnly=yes".into(),
            ]);
        }

        let mut command = Command::new("ssh");
        command.args(options.iter().flat_map(|option| ["-o", option])).args([
            "-p",
            &origin.port.to_string(),
            "-l",
            self.user,
            "--",
            &host,
        ]);
        command
            .arg(format!("{} '{}'", self.service, self.path))
            .current_dir("/")
            .kill_on_drop(true)
            .process_group(0);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("could not run ssh")?;
        let (output, mut errors) =
            child.stdout.take().zip(child.stderr.take()).context("ssh has no output")?;
        let complaints = tokio::spawn(async move {
            let mut start = Vec::new();
            (&mut errors).take(ERROR_BYTES).read_to_end(&mut start).await?;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await.map(|_| start)
        });
        let mut output = BufReader::with_capacity(CHUNK_BYTES, output);
        if output.fill_buf().await?.is_empty() {
            bail!("ssh failed: {}", String::from_utf8_lossy(complaints.await??.trim_ascii()));
        }
        Ok((child, output))
    }
}

/// In memory, so that it is never on a disk.
fn key_file(key: &SecretString) -> Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(c"key", MemfdFlags::CLOEXEC)?);
    rustix::fs::fchmod(&file, 0o600.into())?;
    file.write_all(key.expose_secret().as_bytes())?;
    Ok(file)
}

async fn relay(
    client: OnUpgrade,
    mut ssh: Child,
    mut from_server: BufReader<ChildStdout>,
    pusher: Option<(String, SecretSettings)>,
    ticket: &mut Ticket,
) -> Result<()> {
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client.await?));
    let (sent, mut received) = (ticket.sent_bytes.clone(), 0);
    let mut from_client =
        InspectReader::new(from_client, |bytes| _ = sent.fetch_add(bytes.len() as u64, Ordering::Relaxed));
    let mut to_client = InspectWriter::new(to_client, |bytes| received += bytes.len() as u64);
    let mut to_server = ssh.stdin.take().context("ssh has no input")?;

    let up = async {
        if let Some((name, secret)) = &pusher {
            let (updates, start) = read_updates(&mut from_client).await?;
            if let Err(denial) = updates.check([(name, secret)].into_iter()) {
                return Ok(updates.report(&ticket.deny(denial)));
            }
            updates.describe().map_or(Ok(()), |detail| ticket.describe(detail))?;
            to_server.write_all(&start).await?;
        }
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        drop(to_server);
        std::future::pending::<Result<_>>().await
    };
    let refusal = tokio::select! {
        refusal = up => refusal?,
        down = tokio::io::copy_buf(&mut from_server, &mut to_client) => down.map(|_| Vec::new())?,
    };
    to_client.write_all(&refusal).await?;
    to_client.shutdown().await?;
    // A refused client reads no answer before it has sent its pack.
    let _ = tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await;
    ticket.completion.received_bytes = received;
    Ok(())
}

/// Also returns all that was read.
async fn read_updates(client: &mut (impl AsyncRead + Unpin)) -> Result<(Updates, Vec<u8>)> {
    let mut start = Vec::with_capacity(CHUNK_BYTES);
    loop {
        anyhow::ensure!(client.read_buf(&mut start).await? > 0, "the push ends before its list of refs does");
        if let Some(updates) = Updates::parse(&start)? {
            return Ok((updates, start));
        }
    }
}
