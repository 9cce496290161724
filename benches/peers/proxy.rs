//! curl and npm to nginx over TLS: directly, and through each proxy that adds a credential.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use serde_json::json;
use testkit::Certificates;

use crate::memory;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median};

const SECRET: &str = "bench-4f1c9a7e22d8b6035e71";
const RUNS: usize = 5;
const REQUESTS: u32 = 3000;
const FILE_MEGABYTES: u32 = 1000;
/// Larger packages are native programs, which would make it a test of one download.
const PACKAGE_KILOBYTES: u32 = 15_000;

#[derive(Clone, Copy)]
enum Route {
    Direct,
    Steading,
    Srt,
    Mitmdump,
    /// The floor: nginx ends TLS and adds the header, with no scrubbing and no log, behind one relay.
    Nginx,
}

struct Site<'a> {
    scene: &'a Scene,
    url: String,
    mitm_port: u16,
    relay_port: u16,
    _servers: [Server; 4],
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

pub fn compare(scene: &Scene) -> Result<()> {
    let site = Site::start(scene)?;
    let routes = [Route::Direct, Route::Steading, Route::Srt, Route::Mitmdump, Route::Nginx];
    // The routes take turns, so that a slow minute costs them all alike.
    let medians = |path: &str| -> Result<[f64; 5]> {
        let mut times = routes.map(|_| Vec::new());
        for _ in 0..RUNS {
            for (route, times) in routes.into_iter().zip(&mut times) {
                times.push(site.curl(route, path)?);
            }
        }
        Ok(times.map(median))
    };

    table::heading("The broker");
    let [direct, ours, srt, mitm, nginx] =
        medians("large")?.map(|total| total * 1000.0 / f64::from(FILE_MEGABYTES));
    table::alone("A download with no proxy, ms a GB", direct);
    table::compare("Download, ms a GB", ours, "mitmdump", mitm, 0.5);
    table::compare("Download, ms a GB", ours, "nginx behind a relay", nginx, 1.0);
    table::compare("Download, ms a GB", ours, "srt", srt, 0.5);
    let [direct, ours, srt, mitm, nginx] =
        medians(&format!("small?[1-{REQUESTS}]"))?.map(|total| total * 1000.0 / f64::from(REQUESTS));
    table::alone("A request with no proxy, µs", direct);
    table::compare("Added to each request, µs", ours - direct, "srt", srt - direct, 0.75);
    table::compare("Added to each request, µs", ours - direct, "mitmdump", mitm - direct, 0.5);
    table::compare("Added to each request, µs", ours - direct, "nginx behind a relay", nginx - direct, 1.0);
    table::compare(
        "More memory during a 5 GB download, MiB",
        site.peak("large?[1-5]")? - site.peak("small")?,
        "the limit",
        30.0,
        1.0,
    );
    site.install_packages()
}

impl<'a> Site<'a> {
    fn start(scene: &'a Scene) -> Result<Self> {
        let free_port = || Ok::<_, anyhow::Error>(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        let (port, mitm_port, root) = (free_port()?, free_port()?, scene.path("site"));
        let (front_port, relay_port) = (free_port()?, free_port()?);
        let Certificates { authority, certificate, key } = Certificates::new()?;
        let url = format!("https://localhost:{port}");
        let nginx = |port: u16, upstream: &str, locations: &str| {
            format!(
                "daemon off; master_process off; pid {port}.pid; events {{}}
                 http {{ access_log off; keepalive_requests 1000000; {upstream}
                     client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
                     server {{ listen 127.0.0.1:{port} ssl; ssl_certificate site.pem; ssl_certificate_key key.pem; root .;
                         {locations} }} }}"
            )
        };
        let guarded = format!(
            "location / {{ if ($http_authorization != 'Bearer {SECRET}') {{ return 401; }} }} location /packages {{}}"
        );
        let upstream =
            format!("upstream site {{ server 127.0.0.1:{port}; keepalive 4; keepalive_requests 1000000; }}");
        let passing = format!(
            "location / {{ proxy_pass https://site; proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 64k;
                 proxy_buffers 4 64k; proxy_set_header Connection ''; proxy_set_header Authorization 'Bearer {SECRET}'; }}"
        );
        let secret =
            format!("[secrets.bench]\nvalue = {{ env = 'TOKEN' }}\nenv = 'TOKEN'\nallow = ['GET {url}/**']");
        let network = format!(
            "[network]\nextra_ca = '{}'\nhosts = {{ localhost = '127.0.0.1' }}",
            root.join("ca.pem").display()
        );
        let srt = json!({
            "network": { "allowedDomains": ["localhost", "127.0.0.1"], "deniedDomains": [], "tlsTerminate": {} },
            "filesystem": { "denyRead": [], "allowWrite": [], "denyWrite": [] },
            "credentials": { "envVars": [{ "name": "TOKEN", "mode": "mask", "injectHosts": ["localhost"] }] },
        });
        let files = [
            ("ca.pem", authority),
            ("site.pem", certificate),
            ("key.pem", key),
            ("site.conf", nginx(port, "", &guarded)),
            ("front.conf", nginx(front_port, &upstream, &passing)),
            ("srt.json", srt.to_string()),
        ];
        files.iter().try_for_each(|(name, text)| scene.write(&format!("site/{name}"), text))?;
        scene.write("steading/config.toml", &format!("{network}\n{secret}\n"))?;
        time(scene.command("sh", &root).args([
            "-c",
            &format!("echo ok > small; head -c {FILE_MEGABYTES}000000 /dev/urandom > large; sync"),
        ]))?;

        let mut mitm = scene.command("mitmdump", &root);
        mitm.args([
            "-q",
            "--listen-host",
            "127.0.0.1",
            "-p",
            &mitm_port.to_string(),
            "--modify-headers",
            &format!("|~q|Authorization|Bearer {SECRET}"),
        ]);
        mitm.args(
            ["confdir=.", "stream_large_bodies=1m", "ssl_verify_upstream_trusted_ca=ca.pem"]
                .iter()
                .flat_map(|setting| ["--set", setting]),
        );
        let nginx = |file, port| {
            Server::listening(
                scene.command("nginx", &root).args(["-e", "stderr", "-c", file, "-p"]).arg(&root),
                port,
            )
        };
        let mut relay = scene.command("socat", &root);
        relay.arg("-b131072").arg(format!("TCP-LISTEN:{relay_port},bind=127.0.0.1,fork,nodelay"));
        relay.arg(format!("TCP:127.0.0.1:{front_port},nodelay"));
        let servers = [
            nginx("site.conf", port)?,
            nginx("front.conf", front_port)?,
            Server::listening(&mut relay, relay_port)?,
            Server::listening(&mut mitm, mitm_port)?,
        ];
        Ok(Self { scene, url, mitm_port, relay_port, _servers: servers })
    }

    fn command(&self, route: Route, folder: &Path, script: &str) -> Command {
        let file = |name: &str| self.scene.path("site").join(name);
        let mut command =
            self.scene.command(["bash", STEADING, "srt", "bash", "bash"][route as usize], folder);
        match route {
            Route::Direct => {
                command.env("CURL_CA_BUNDLE", file("ca.pem")).env("npm_config_cafile", file("ca.pem"))
            }
            Route::Nginx => command
                .env("CURL_CA_BUNDLE", file("ca.pem"))
                .env("VIA", format!("127.0.0.1:{}", self.relay_port)),
            Route::Steading => command.args(["exec", "--secret", "bench", "--", "bash"]),
            Route::Srt => command.arg("--settings").arg(file("srt.json")),
            Route::Mitmdump => command
                .env("CURL_CA_BUNDLE", file("mitmproxy-ca-cert.pem"))
                .env("https_proxy", format!("http://127.0.0.1:{}", self.mitm_port)),
        };
        command.env("NODE_EXTRA_CA_CERTS", file("ca.pem")).env(
            "TOKEN",
            if matches!(route, Route::Mitmdump | Route::Nginx) { "placeholder" } else { SECRET },
        );
        command.args(["-c", script]);
        command
    }

    fn curl_command(&self, route: Route, path: &str) -> Command {
        let curl = format!(
            "curl -sSf --fail-early --http1.1 --noproxy '' --connect-to ::${{VIA:-:}} -H \"Authorization: Bearer $TOKEN\" '{}/{path}' > /dev/null",
            self.url
        );
        self.command(
            route,
            &self.scene.small,
            &format!("began=$(date +%s%N); {curl} && echo $(($(date +%s%N) - began))"),
        )
    }

    /// In milliseconds, by a clock inside the sandbox, so that its start is not counted.
    fn curl(&self, route: Route, path: &str) -> Result<f64> {
        let output = self.curl_command(route, path).stdout(Stdio::piped()).output()?;
        let nanoseconds = String::from_utf8_lossy(&output.stdout).trim().parse::<f64>();
        Ok(nanoseconds
            .with_context(|| format!("curl failed: {}", String::from_utf8_lossy(&output.stderr)))?
            / 1e6)
    }

    /// Of steading's whole process tree, curl included.
    fn peak(&self, path: &str) -> Result<f64> {
        let mut child = self.curl_command(Route::Steading, path).spawn()?;
        let peak = memory::peak_until_exit(&mut child)?;
        ensure!(child.wait()?.success(), "curl failed");
        Ok(peak)
    }

    /// The peers' own dependencies make a mirror of real packages.
    fn install_packages(&self) -> Result<()> {
        let installed =
            PathBuf::from(std::env::var_os("STEADING_PEERS").context("scripts/bench installs the peers")?)
                .join("node_modules");
        let mirror = self.scene.path("site/packages");
        fs_err::create_dir(&mirror)?;
        let pack = format!(
            "for manifest in */package.json @*/*/package.json; do name=${{manifest%/*}}; [ $(du -sk $name | cut -f 1) -gt {PACKAGE_KILOBYTES} ] ||
             tar czf \"$0/$(echo $name | tr -d @ | tr / -).tgz\" -C $name --transform 's,^\\.,package,' .; done"
        );
        time(self.scene.command("sh", &installed).args(["-c", &pack]).arg(&mirror))?;
        let (mut wanted, mut locked) = (json!({}), json!({}));
        for file in fs_err::read_dir(&mirror)? {
            let name = file?.file_name().to_string_lossy().replace(".tgz", "");
            locked[format!("node_modules/{name}")] =
                json!({ "version": "1.0.0", "resolved": format!("{}/packages/{name}.tgz", self.url) });
            wanted[name] = json!("*");
        }
        let count = wanted.as_object().map_or(0, |wanted| wanted.len());
        locked[""] = json!({ "dependencies": wanted });

        let mut times = [Vec::new(), Vec::new()];
        for run in 0..RUNS * 2 {
            let folder = format!("npm-{run}");
            self.scene.write(&format!("{folder}/package.json"), &locked[""].to_string())?;
            self.scene.write(
                &format!("{folder}/package-lock.json"),
                &json!({ "lockfileVersion": 3, "packages": locked }).to_string(),
            )?;
            self.scene.write(&format!("{folder}/.gitignore"), ".cache/\n")?;
            let script =
                "no_proxy= NO_PROXY= npm ci --ignore-scripts --no-audit --no-update-notifier --cache .cache";
            times[run % 2].push(time(&mut self.command(
                [Route::Direct, Route::Steading][run % 2],
                &self.scene.path(&folder),
                script,
            ))?);
        }
        let [host, ours] = times.map(median);
        table::compare(
            &format!("`npm ci` of {count} packages, with start and clean-up, ms"),
            ours,
            "the host",
            host,
            1.2,
        );
        Ok(())
    }
}

impl Server {
    fn listening(command: &mut Command, port: u16) -> Result<Self> {
        let mut server = Self(
            command.stderr(Stdio::inherit()).spawn().with_context(|| format!("could not run {command:?}"))?,
        );
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            ensure!(server.0.try_wait()?.is_none(), "{command:?} failed");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }
}
