//! Real programs, unmodified, through the broker.

use std::process::Stdio;

use crate::rig::{Ran, Rig, assert_holds, free_port, skip, wait_until, write};
use crate::toolchains::with_real;
use crate::web::{SECRET, Web};

const READ_FILES: &str = "allow = ['GET API/**']";
const PUSHING: &str = "push = ['refs/heads/agent/**']";

/// Needs a remote called origin.
const PUSHES: &str = "git fetch -q origin main; head -c 3000000 /dev/urandom > large; git add large; git commit -qm work
                      git push -q origin HEAD:refs/heads/agent/fix
                      for refs in HEAD:main 'HEAD:agent/two HEAD:main' :agent/fix HEAD:refs/tags/v1; do ! git push -q origin $refs || exit 1; done
                      git commit -q --amend -m other; head -c 3000000 /dev/urandom > large; git commit -qam more; ! git push -q origin HEAD:main || exit 1";

fn check_pushes(web: &Web) {
    web.inside(PUSHES).said(&[
        "refs/heads/main may not be pushed: the secret api allows only refs/heads/agent/**",
        "deletions are always refused",
    ]);
    let refs = web.sh("git -C ../site/repo.git for-each-ref --format='%(refname) %(subject)'");
    assert_eq!(refs, "refs/heads/agent/fix work\nrefs/heads/main first\n");
    assert_holds(&web.steading(&["log", "--receipt"]).stdout, &["push refs/heads/agent/fix"]);
}

fn git_over_https_fetches_and_pushes_only_the_secret_s_refs(rig: Rig) {
    let web = Web::new(rig, "", &format!("allow = ['GET,POST API/git/**']\n{PUSHING}"));
    web.sh("git clone -q --bare . ../site/repo.git; git remote add origin API/git/repo.git");
    check_pushes(&web);
    let login = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("x-access-token:{SECRET}"));
    assert!(
        web.site
            .requests()
            .iter()
            .any(|request| request.header("authorization") == Some(&format!("Basic {login}")))
    );

    web.configure("", "allow = ['READ API/git/**']");
    web.inside(
        "git clone -q API/git/repo.git /tmp/clone; cd /tmp/clone; ! git push -q origin HEAD:agent/other",
    );
}

fn git_over_ssh_works_under_the_same_rule_with_the_key_on_the_host(rig: Rig) {
    let mut web = Web::new(rig, "", READ_FILES);
    let Some(sshd) =
        ["/usr/sbin/sshd", "/usr/bin/sshd"].into_iter().find(|path| std::path::Path::new(path).exists())
    else {
        return skip("sshd is not installed");
    };
    let user = Ran::of(web.program("id").arg("-un"));
    if user.code != 0 || rustix::process::getuid().is_root() && !std::path::Path::new("/run/sshd").exists() {
        return skip("sshd cannot log this user in");
    }
    let port = free_port();
    let (folder, login) = (
        web.outside("site").display().to_string(),
        format!("ssh://{}@api.example.test:{port}", user.stdout.trim()),
    );
    web.sh(&format!(
        "git clone -q --bare . ../site/repo.git; git remote add origin {login}{folder}/repo.git; cd ../site; mkdir ~/.ssh
         for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done; echo [api.example.test]:{port} $(cat host.pub) > ~/.ssh/known_hosts"
    ));
    let options = format!(
        "ListenAddress=127.0.0.1:{port} HostKey={folder}/host AuthorizedKeysFile={folder}/client.pub StrictModes=no PidFile=none"
    );
    let mut server = web.program("timeout");
    server
        .args(["600", sshd, "-D", "-f", "/dev/null"])
        .args(options.split(' ').flat_map(|option| ["-o", option]));
    let server = server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("sshd listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

    web.set("API_TOKEN", std::fs::read_to_string(format!("{folder}/client")).unwrap());
    web.configure("", &format!("allow = ['GET,POST {login}{folder}/*.git']\n{PUSHING}"));
    check_pushes(&web);
    let refused = format!(
        "! git ls-remote {login}/etc || exit 1; ! eval \"$GIT_SSH_COMMAND -p {port} api.example.test 'cat /etc/passwd'\" || exit 1"
    );
    web.inside(&refused).printed("").said(&["needs a granted secret", "only git's fetch and push"]);
    web.sh(": > ~/.ssh/known_hosts");
    Ran::of(&mut web.script("git fetch origin")).exited(128).said(&["Host key verification failed"]);
    crate::processes::signal(&server, rustix::process::Signal::TERM);
    Ran::after(server);
}

fn node_s_fetch_is_caught_by_name(rig: Rig) {
    let Some(rig) = with_real(rig, "node") else { return };
    let web = Web::new(rig, "", READ_FILES);
    let script = "for (const url of ['API/x', 'https://other.example.test/', 'http://other.example.test/'])
                      console.log((await fetch(url, { headers: { authorization: process.env.TOKEN } })).status)";
    web.inside(&format!("env -u https_proxy -u HTTPS_PROXY node --input-type=module -e \"{script}\""))
        .printed("200\n403\n403\n");
    assert_eq!(web.had_secret("authorization"), [true]);
}

fn npm_installs_a_scoped_package_from_a_registry_that_needs_a_token(rig: Rig) {
    let Some(rig) = with_real(rig, "npm") else { return };
    let web = Web::new(rig, "", READ_FILES);
    write(&web.outside("site/source/package.json"), r#"{ "name": "@scope/answer", "version": "1.0.0" }"#);
    write(&web.outside("site/source/index.js"), "module.exports = 42");
    let version = r#"{ "name": "@scope/answer", "version": "1.0.0", "dist": { "tarball": "API/files/scope-answer-1.0.0.tgz" } }"#;
    write(
        &web.outside("site/@scope/answer"),
        &web.spell(&format!(
            r#"{{ "dist-tags": {{ "latest": "1.0.0" }}, "versions": {{ "1.0.0": {version} }} }}"#
        )),
    );
    web.sh("(cd ../site; npm pack --silent ./source); echo {} > package.json
            printf 'registry=API/files/\n//api.example.test:PORT/:_authToken=${TOKEN}\n' > .npmrc");
    web.inside("npm install --silent @scope/answer; node -p 'require(\"@scope/answer\")'").printed("42\n");
    assert_eq!(web.site.requests()[0].path, "api.example.test/files/@scope%2fanswer");
    assert!(web.had_secret("authorization").into_iter().all(|had| had));
}

fn pip_installs_and_requests_and_strict_tls_work(rig: Rig) {
    let Some(rig) = with_real(rig, "pip3") else { return };
    let web = Web::new(rig, "", READ_FILES);
    let files = [
        ("answer.py", "value = 42"),
        ("answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n"),
        ("answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("answer-1.dist-info/RECORD", ""),
    ];
    files.iter().for_each(|(name, text)| write(&web.outside("site/source").join(name), text));
    write(&web.outside("site/answer/index.html"), r#"<a href="answer-1-py3-none-any.whl">answer</a>"#);
    web.sh("cd ../site/source; python3 -m zipfile -c ../answer/answer-1-py3-none-any.whl *");
    // Pip carries its own copy of requests. The flag is what Python 3.13 turns on by default.
    let python = "import answer, os, ssl, urllib.request\nfrom pip._vendor import requests\n\
                  strict = ssl.create_default_context(); strict.verify_flags |= ssl.VERIFY_X509_STRICT\n\
                  print(answer.value, urllib.request.urlopen('API/x', context=strict).status, requests.get('API/y', auth=('me', os.environ['TOKEN'])).status_code)";
    web.inside(&format!("pip3 install -q --target /tmp/packages -i API/files answer; PYTHONPATH=/tmp/packages python3 -c \"{python}\"")).printed("42 200 200\n");
    assert_eq!(web.audit().last().unwrap()["secrets"][0], "api");
}

fn the_chain_verifies_for_a_guest_whose_clock_is_far_off(rig: Rig) {
    let script = "for time in 86400 4000000000; do openssl s_client -proxy ${https_proxy#*//} -connect api.example.test:PORT \
                  -x509_strict -verify_return_error -attime $time < /dev/null 2>&1 | grep -m1 'Verify return'; done";
    Web::new(rig, "", READ_FILES).inside(script).printed(&"Verify return code: 0 (ok)\n".repeat(2));
}

fn cargo_builds_with_a_crate_from_a_registry(rig: Rig) {
    let Some(rig) = with_real(rig, "cargo") else { return };
    let web = Web::new(rig, "", READ_FILES);
    write(&web.outside("site/answer-1.0.0/Cargo.toml"), "[package]\nname = 'answer'\nversion = '1.0.0'\n");
    write(&web.outside("site/answer-1.0.0/src/lib.rs"), "pub const VALUE: u8 = 42;");
    web.sh(r#"cd ../site; tar czf answer.crate answer-1.0.0; mkdir -p an/sw; echo '{"dl": "API/files/{crate}.crate"}' > config.json
              printf '{"name":"answer","vers":"1.0.0","deps":[],"features":{},"cksum":"%.64s"}' "$(sha256sum answer.crate)" > an/sw/answer"#);
    write(&web.project.join(".cargo/config.toml"), &web.spell("registries.own.index = 'sparse+API/files/'"));
    write(
        &web.project.join("Cargo.toml"),
        "[package]\nname = 'demo'\nedition = '2021'\n[dependencies]\nanswer = { version = '1', registry = 'own' }\n",
    );
    write(&web.project.join("src/main.rs"), r#"fn main() { println!("{}", answer::VALUE) }"#);
    web.inside("cargo run -q").printed("42\n");
}

fn apt_updates_and_downloads(rig: Rig) {
    let Some(rig) = with_real(rig, "apt-get") else { return };
    let web = Web::new(rig, "", READ_FILES);
    write(
        &web.outside("site/source/DEBIAN/control"),
        "Package: answer\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: a test\n",
    );
    web.sh(r#"cd ../site; chmod -R 755 source; dpkg-deb -b source answer.deb
              { cat source/DEBIAN/control; echo Filename: answer.deb; stat -c 'Size: %s' answer.deb; printf 'SHA256: %.64s\n' "$(sha256sum answer.deb)"; } > Packages
              echo 'deb [trusted=yes] API/files /' > ../project/own.list"#);
    let script = "own=\"-o Dir::Etc::SourceList=$PWD/own.list -o Dir::Etc::SourceParts=-\"; cd /tmp; apt-get $own -qq update; apt-get $own -qq download answer
                  dpkg-deb -f answer_1_all.deb Description";
    web.inside(script).printed("a test\n");
}

on_backends!([bwrap, qemu, firecracker]
    git_over_https_fetches_and_pushes_only_the_secret_s_refs
    git_over_ssh_works_under_the_same_rule_with_the_key_on_the_host
    node_s_fetch_is_caught_by_name
    npm_installs_a_scoped_package_from_a_registry_that_needs_a_token
    pip_installs_and_requests_and_strict_tls_work
    the_chain_verifies_for_a_guest_whose_clock_is_far_off
    cargo_builds_with_a_crate_from_a_registry
    apt_updates_and_downloads
);
