//! SSH into a named sandbox. The server runs here, on the host, as the client's `ProxyCommand`, and turns each
//! channel into a stream of the link. So no image needs an sshd, and no key enters a sandbox.

mod channel;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{PrivateKey, PublicKey};
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session, VerifiedPublicKey};
use russh::{Channel, ChannelId, ChannelOpenFailure, MethodKind, Pty};
use wire::link::Link;
use wire::network::Listener;

use super::calls::Visit;
use super::{Named, ports};

const CLIENT_KEY: &str = "key";
const HOST_KEY: &str = "host-key";
const KNOWN_HOSTS: &str = "known-hosts";

struct Server {
    link: Link,
    /// The words that run the guest.
    guest: Vec<String>,
    client: PublicKey,
}

impl Named<'_> {
    /// Its block for OpenSSH's configuration.
    pub fn ssh_config(&self) -> Result<String> {
        let (name, alias, keys) = (&self.name, format!("steading-{}", self.id), self.keys()?);
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let home = std::env::var_os("STEADING_HOME")
            .map(|_| ["env".to_owned(), format!("STEADING_HOME={}", self.home.data.display())]);
        let proxy: Vec<_> = home
            .into_iter()
            .flatten()
            .chain([program, "ssh".into(), "--proxy".into(), name.clone()])
            .collect();
        let file = |name: &str| {
            format!("\"{}\"", keys.join(name).to_string_lossy().replace('\\', r"\\").replace('"', "\\\""))
        };
        let settings = [
            ("ProxyCommand", wire::shell_line(&proxy)),
            ("IdentityFile", file(CLIENT_KEY)),
            ("IdentitiesOnly", "yes".into()),
            ("IdentityAgent", "none".into()),
            ("HostKeyAlias", alias),
            ("UserKnownHostsFile", file(KNOWN_HOSTS)),
            ("StrictHostKeyChecking", "yes".into()),
            ("UpdateHostKeys", "no".into()),
            ("ForwardAgent", "no".into()),
            ("ForwardX11", "no".into()),
        ];
        let lines = settings.map(|(key, value)| format!("  {key} {}\n", value.replace('%', "%%"))).concat();
        anyhow::ensure!(
            lines.lines().count() == 10,
            "a path has a line break in it, which OpenSSH cannot take"
        );
        Ok(format!("Host {name} {name}.steading\n{lines}"))
    }

    /// Speaks SSH on standard input and output, until the client leaves.
    pub async fn serve_ssh(&self) -> Result<()> {
        let read = |name| anyhow::Ok(PrivateKey::from_openssh(fs_err::read(self.keys()?.join(name))?)?);
        let visiting = self.visit(Visit { command: Some(vec!["ssh".into()]), ..Visit::default() }).await?;
        let mut config = Config::default();
        (config.methods, config.keys) = ([MethodKind::PublicKey][..].into(), vec![read(HOST_KEY)?]);
        (config.auth_rejection_time_initial, config.inactivity_timeout) = (Some(Duration::ZERO), None);
        let client = read(CLIENT_KEY)?.public_key().clone();
        let server = Server { link: visiting.sandbox.link, guest: visiting.setting.guest, client };
        let stream = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        let session = russh::server::run_stream(Arc::new(config), stream, server)
            .await
            .context("this is for an SSH client's ProxyCommand")?;
        // A client that simply hangs up is no failure.
        let _ = session.await;
        Ok(())
    }

    /// Their folder. They are made when they are first needed.
    fn keys(&self) -> Result<PathBuf> {
        let folder = self.folder().join("ssh");
        if folder.exists() {
            return Ok(folder);
        }
        let draft = tempfile::tempdir_in(self.folder())?;
        for name in [CLIENT_KEY, HOST_KEY] {
            let mut seed = [0; 32];
            rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
            let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed));
            let mut file = std::fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(draft.path().join(name))?;
            file.write_all(key.to_openssh(LineEnding::LF)?.as_bytes()).and_then(|()| file.sync_data())?;
            if name == HOST_KEY {
                fs_err::write(
                    draft.path().join(KNOWN_HOSTS),
                    format!("steading-{} {}\n", self.id, key.public_key().to_openssh()?),
                )?;
            }
        }
        // Another command may have been quicker.
        std::fs::rename(draft.path(), &folder)
            .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        Ok(folder)
    }
}

impl Server {
    fn forward(&self, listener: Listener, channel: Channel<Msg>, reply: ChannelOpenHandle) {
        let link = self.link.clone();
        tokio::spawn(async move {
            let Ok(stream) = ports::connect(&link, listener).await else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            channel::carry(channel, stream).await;
        });
    }
}

/// Whatever is not here is refused: forwarding from the sandbox to the host, the agent, and X11.
impl Handler for Server {
    type Error = russh::Error;

    async fn auth_publickey(&mut self, _: &str, key: VerifiedPublicKey<'_>) -> Result<Auth, Self::Error> {
        Ok(if key.public_key.key_data() == self.client.key_data() { Auth::Accept } else { Auth::reject() })
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        tokio::spawn(channel::run(channel, self.link.clone(), self.guest.clone()));
        reply.accept().await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        self.forward(
            Listener::Port { host: host.to_owned(), port: port.try_into().unwrap_or(0) },
            channel,
            reply,
        );
        Ok(())
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        path: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        self.forward(Listener::Socket(path.to_owned()), channel, reply);
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn exec_request(
        &mut self,
        id: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(id)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        if name == wire::process::SFTP_COMMAND {
            session.channel_success(id)
        } else {
            session.channel_failure(id)
        }
    }
}

/// The user's shell in the sandbox, running `line` if there is one. It is no login shell, whose profile would
/// replace the PATH.
pub fn shell(line: Option<std::ffi::OsString>) -> Vec<std::ffi::OsString> {
    let words = ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" "$@""#, "sh"].map(Into::into);
    words.into_iter().chain(line.into_iter().flat_map(|line| ["-c".into(), line])).collect()
}
