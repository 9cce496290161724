//! Runs the commands of the README and the docs, line by line, as a reader would. The model is scripted, and
//! scripts stand in for the reader's other tools.

use std::path::Path;

use testkit::{Server, say, shell};

use crate::github::GitHub;
use crate::household::Service;
use crate::images::with_tiny_image;
use crate::loop_lives::has_run;
use crate::loops::{SIGNAL, TICK};
use crate::rig::{Ran, Rig, executable, skip, wait_until, write};
use crate::terminal::Terminal;
use crate::visitor::Visitor;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Lines that cannot run here, by a part of theirs, and what runs the like.
const ELSEWHERE: &[(&str, &str)] = &[
    ("scripts/setup", "scripts/release"),
    ("scripts/test", ".ci/run"),
    ("--image dev", "scripts/test-vm, which builds that image"),
    ("--base dev", "scripts/test-vm, which builds that image"),
    ("image pull", "images.rs, with a registry of its own"),
    ("doctor --fix", "scripts/test-vm"),
    ("firecracker", "scripts/test-vm"),
    ("kubectl", "scripts/test-cluster"),
    ("kubernetes", "scripts/test-cluster"),
    ("--pip", "plugin_packages.rs, with a registry of its own"),
    ("--npm", "plugin_packages.rs, with a registry of its own"),
    ("example.com", "broker.rs and plugins.rs, with a site of their own"),
];

/// What a page takes for granted.
const BEFORE: &[(&str, &str)] = &[
    ("chat.md", "steading run first"),
    ("commands.md", "steading run 'the task'"),
    ("long-work.md", "steading run first; steading run --max-steps 1 second || :"),
    ("images.md", "gzip < ../tiny.tar > rootfs.tar.gz"),
    ("plugins.md", "cp -r $EXAMPLES examples"),
    ("vendors.md", "echo claude > script.sh; chmod +x script.sh"),
];

const IMPORTS: &[(&str, &str)] = &[
    (".strangeclaw/config.yaml", "llm:\n  model: openai/coder\n  api_key: sk-1234567890\n"),
    (
        ".cireilclaw/agents/ada/config/engine.toml",
        "[own]\napiBase = 'http://127.0.0.1:9/v1'\ndefaultModel = 'm'\nisGlobalDefault = true\n",
    ),
    (".config/foundry/projects/app/git-config.json", r#"{ "repositories": [] }"#),
];

fn reader() -> (Rig, Server, GitHub) {
    let mut rig = Rig::new();
    let work = format!("date +%N >> made; {TICK} 2> /dev/null || :");
    let command = shell(&work);
    let model =
        Server::answering(move |request| if has_run(request) { say(SIGNAL) } else { command.clone() });
    let model = rig.served_by(model.unwrap(), "openai", "");
    for api in ["anthropic", "openai-responses", "gemini"] {
        rig.configure(
            &format!("[providers.own-{api}]\napi = '{api}'\nbase_url = '{}'", model.url),
            "[providers.test",
        );
    }
    for vendor in ["claude", "codex", "gemini"] {
        rig.fake_program(vendor, &format!("{work}; echo '{SIGNAL}'"));
    }
    for (tool, script) in
        [("make", "test -e made"), ("cargo", "test -e made"), ("gh", "echo ghp_0123456789abcdef")]
    {
        rig.fake_program(tool, script);
    }
    rig.fake_program("steading", &format!("exec {} \"$@\"", executable().display()));
    rig.set("EXAMPLES", Path::new(ROOT).join("examples"));
    IMPORTS.iter().for_each(|(name, text)| write(&rig.home.join(name), text));
    rig.sh("mkdir -p ~/.local/share; ln -s $STEADING_HOME ~/.local/share/steading");
    let github = GitHub::new(&mut rig, "");
    (rig, model, github)
}

fn follow(page: &str, lines: &[&str]) {
    let (rig, _model, _github) = reader();
    let Some(rig) = with_tiny_image(rig) else { return };
    BEFORE.iter().filter(|(name, _)| *name == page).for_each(|(_, script)| drop(rig.sh(script)));
    let visitor = (page == "web.md").then(|| Visitor::of(&rig, ""));
    let mut service = None;
    for line in lines {
        let line = line.split(" # ").next().unwrap().trim().trim_start_matches("$ ");
        let mut shell = rig.program("bash");
        let address = visitor.as_ref().map_or("", |visitor| &visitor.address);
        shell.args(["-ec", &line.replace("127.0.0.1:7171", address).replace("curl ", "curl --fail ")]);
        if let Some((_, other)) = ELSEWHERE.iter().find(|(part, _)| line.contains(part)) {
            skip(&format!("`{line}` needs more than this machine; see {other}"));
        } else if line.starts_with("http:") || visitor.is_some() && line == "steading serve" {
            // The visitor has started it, and read that link.
        } else if line.ends_with("steading serve") {
            rig.configure("[web]\nlisten = '127.0.0.1:0'", "[models");
            let mut shell = rig.program("bash");
            service = Some(Service(Some(
                shell.args(["-ec", &line.replace("steading serve", "exec steading serve")]).spawn().unwrap(),
            )));
            wait_until("it serves", || rig.steading(&["serve", "--link"]).code == 0);
        } else if line.starts_with("steading chat") && !line.contains("--agent") {
            let terminal = Terminal::run(shell);
            terminal.wait_for("% context").press("\x04");
            terminal.exited(0);
        } else {
            let ran = Ran::of(&mut shell);
            assert_eq!(ran.code, 0, "{page}: {line}: {ran:?}");
        }
        let is_looping =
            |session: &serde_json::Value| session["state"] == "running" && session["name"].is_null();
        wait_until("a detached loop has ended", || {
            !rig.steading(&["ls", "--json"]).lines().iter().any(is_looping)
        });
    }
    service.map(Service::stop);
    rig.sh("steading watch --stop; steading down dev || :");
}

#[test]
fn every_example_of_a_command_runs() {
    let Ok(docs) = Path::new(ROOT).join("docs").read_dir() else {
        return skip("the checkout is out of reach");
    };
    let pages = docs.map(|entry| entry.unwrap().path()).chain([Path::new(ROOT).join("README.md")]);
    let mut blocks = 0;
    for page in pages.filter(|page| page.extension().unwrap() == "md") {
        for block in std::fs::read_to_string(&page).unwrap().split("```sh\n").skip(1) {
            let lines: Vec<_> = block.lines().take_while(|line| *line != "```").collect();
            follow(page.file_name().unwrap().to_str().unwrap(), &lines);
            blocks += 1;
        }
    }
    assert!(blocks > 10);
}
