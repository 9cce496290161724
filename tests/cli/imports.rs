//! Moving in from other tools, and then using what has come.

use std::path::{Path, PathBuf};

use serde_json::json;
use testkit::{Server, TELEGRAM_TOKEN, Telegram, say, shell};

use crate::discord_mock::{CHANNEL, Discord, TOKEN};
use crate::household::Service;
use crate::rig::{KEY, Ran, Rig, assert_holds, wait_until, write};
use crate::terminal::Terminal;
use crate::web::{SECRET, Web};

const STRANGECLAW: &str =
    "llm:\n  model: openai/coder\n  api_base: http://127.0.0.1:9/v1\n  api_key: sk-test-3f9a1c77e2b04d58\n";
const CREDENTIAL: &str =
    "credentials:\n  tracker:\n    token: tracker-token\n    allowed_hosts: [tracker.example.test]\n";
const SKILL: &str = "---\nname: tidy\ndescription: Tidies the barn.\n---\nSweep.\n";

/// Makes the folder `old`.
fn source(rig: &Rig, files: &[(&str, &str)]) -> PathBuf {
    files.iter().for_each(|(name, text)| write(&rig.outside("old").join(name), text));
    rig.outside("old")
}

fn import(rig: &Rig, flags: &[&str]) -> Ran {
    Ran::of(rig.command(&["import"]).arg(rig.outside("old")).args(flags))
}

fn read(rig: &Rig, name: &str) -> String {
    std::fs::read_to_string(rig.data.join(name)).unwrap_or("(absent)".into())
}

/// All but the log, and the folders that any command makes.
fn state(rig: &Rig, folder: &Path) -> String {
    let find = r"find . -mindepth 1 ! -name 'log.*' ! -name sessions ! -name import.lock -printf '%p %m\n' -type f -exec cksum {} \;";
    rig.sh(&format!("cd {} 2>/dev/null || exit 0; {find} | sort", folder.display()))
}

#[track_caller]
fn assert_only_in_the_store(rig: &Rig, ran: &Ran, secrets: &[&str]) {
    for secret in secrets {
        assert_eq!(
            rig.sh(&format!("cd {}; grep -rlF -e '{secret}' .", rig.data.display())),
            "./secrets.json\n"
        );
        assert!(!ran.stdout.contains(secret) && !ran.stderr.contains(secret), "{ran:?}");
    }
}

fn serve_at(rig: &Rig, agent: &str, service: &str, url: &str) -> Service {
    let (file, table) = (format!("agents/{agent}/agent.toml"), format!("[{service}]"));
    write(&rig.data.join(&file), &read(rig, &file).replace(&table, &format!("{table}\napi_url = '{url}'")));
    Service(Some(rig.command(&["serve"]).spawn().unwrap()))
}

fn engine(server: &Server, key: &str) -> String {
    format!(
        "[default]\napiBase = '{}/v1'\napiKey = '{key}'\ndefaultModel = 'coder'\nisGlobalDefault = true\n",
        server.url
    )
}

#[test]
fn a_credential_is_injected_only_where_strangeclaw_allowed_it() {
    let mut web = Web::new(Rig::new(), "mode = 'open'", "");
    let secrets = format!(
        "credentials:\n  token:\n    auth_type: bearer\n    token: {SECRET}\n    allowed_hosts: ['api.example.test:{}', '*']\n    \
         allowed_methods: [get, POST]\n    allowed_paths: ['/v1/*', '/v?/odd']\n    protected_headers: [Authorization, Sudo]\n    \
         default_headers: {{X-Version: 2026-03-11}}\n    rate_limit: {{requests: 2, per_seconds: 3600}}\n  spare:\n    token: ''\n",
        web.site.port
    );
    source(&web, &[("secrets.yaml", &secrets)]);
    let ran = import(&web, &[]).succeeded();
    assert_holds(
        &ran.stdout,
        &["any host", "`/v?/odd`", "spare: its token is empty", "Authorization: Bearer $TOKEN"],
    );
    assert_only_in_the_store(&web, &ran, &[SECRET]);

    web.flags = vec!["--secret".into(), "token".into()];
    let script = "status -H 'Sudo: 1' API/v1/a/b; status API/v2/odd; status OTHER/v1/a; status -X PUT API/v1/a; status -d x API/v1/a; status API/v1/c";
    web.inside(script).printed("200 200 200 200 200 429 ");
    assert_eq!(web.had_secret("authorization"), [true, false, false, false, true]);
    let first = web.site.requests().remove(0);
    assert_eq!((first.header("x-version"), first.header("sudo")), (Some("2026-03-11"), None));
}

#[test]
fn strangeclaw_s_model_tools_and_skills_work_and_its_open_bot_is_closed() {
    let (rig, telegram) = (Rig::new(), Telegram::start().unwrap());
    let model = Server::script(vec![say("Hello.")]).unwrap();
    let config = STRANGECLAW.replace("http://127.0.0.1:9", &model.url)
        + "  max_tokens: 777\n  temperature: 0.2\ntools:\n  shell: no\n  spawn_subagent: true\n"
        + &format!("telegram:\n  token: {TELEGRAM_TOKEN}\n  allowed_chat_ids: []\n");
    let old = source(
        &rig,
        &[("config.yaml", &config), ("skills/tidy/SKILL.md", SKILL), ("sessions/1/state.json", "{}")],
    );
    let before = state(&rig, &old);
    let ran = import(&rig, &[]).succeeded();
    assert_holds(
        &ran.stdout,
        &["now nobody can", "config.yaml: llm.temperature\n", "sessions: steading has no use"],
    );
    assert_only_in_the_store(&rig, &ran, &[KEY, TELEGRAM_TOKEN]);
    assert_eq!(state(&rig, &old), before);

    rig.steading(&["run", "greet"]).succeeded();
    let request = model.requests().remove(0);
    assert_eq!(request.header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert_holds(&request.text(), &["Tidies the barn.", "777", "\"name\":\"skill\""]);
    assert!(
        ["shell", "write", "subagent"]
            .iter()
            .all(|tool| !request.text().contains(&format!("\"name\":\"{tool}\"")))
    );
    // The key is the host's alone.
    rig.steading(&["exec", "--secret", "openai-key", "--", "true"]).exited(125).said(&["has no rules"]);

    let _service = serve_at(&rig, "strangeclaw", "telegram", &telegram.url);
    telegram.write(7, 7, json!({ "text": "hello" }));
    wait_until("the stranger is turned away", || {
        read(&rig, "service/log").contains("user 7 in telegram:dm:7 is not in")
    });
    assert_eq!(model.requests().len(), 1);
}

#[test]
fn what_the_user_has_or_has_edited_stays_and_a_second_import_changes_nothing() {
    let rig = Rig::plain();
    let mine = "# My notes.\n[providers.openai] # At work.\napi_key = { env = 'WORK' }\n\n[limits]\nsteps = 9 # Enough.\n";
    rig.config(mine);
    let set = |name, value: &str| {
        Ran::fed(&mut rig.command(&["secret", "set", name]), value.as_bytes()).succeeded()
    };
    set("tracker", "my-own-token");
    let config = format!(
        "{STRANGECLAW}loop:\n  max_iterations: 50\ntelegram:\n  token: {TELEGRAM_TOKEN}\n  allowed_chat_ids: [7, -100]\n"
    );
    source(&rig, &[("config.yaml", &config), ("secrets.yaml", CREDENTIAL), ("skills/tidy/SKILL.md", SKILL)]);
    let untouched = state(&rig, &rig.data);
    let plan = import(&rig, &["--dry-run", "--json"]).succeeded().lines();
    assert!(plan.iter().any(|line| line["action"] == "keep" && line["name"] == "limits.steps"));
    assert_eq!(state(&rig, &rig.data), untouched);

    import(&rig, &[]).succeeded();
    let config = read(&rig, "config.toml");
    assert_holds(&config, &[&mine.lines().collect::<Vec<_>>()[..], &["model = \"openai-2/coder\""]].concat());
    assert_holds(&read(&rig, "agents/strangeclaw/agent.toml"), &["secrets = [\"tracker-2\"]", "allow = [7]"]);
    assert_holds(&read(&rig, "secrets.json"), &["my-own-token"]);

    rig.config(&config.replace(":9/v1", ":10/v1"));
    set("openai-key", "a-newer-key");
    set("tracker-2", "a-newer-token");
    write(&rig.data.join("agents/strangeclaw/core.md"), "Mine now.");
    write(&rig.data.join("skills/tidy/SKILL.md"), "Mine too.");
    let edited = state(&rig, &rig.data);
    import(&rig, &[]).succeeded().said(&["nothing new"]);
    assert_eq!(state(&rig, &rig.data), edited);
}

#[test]
fn a_broken_file_is_named_with_its_line_and_nothing_is_imported() {
    let sound_agent = [
        ("agents/a/core.md", "A."),
        ("agents/a/config/tools.toml", "read = true"),
        ("agents/b/core.md", "B."),
    ];
    let sound_project = [("projects/a/git-config.json", "{}")];
    let job = |schedule| format!("[[jobs]]\nid = 'j'\nprompt = 'Go.'\nschedule = {schedule}");
    for (others, name, text, complaint) in [
        (
            &[("secrets.yaml", CREDENTIAL)][..],
            "config.yaml",
            "llm:\n  model: a/b\n api_key: hunter2\n",
            "line 3",
        ),
        (
            &[("secrets.yaml", CREDENTIAL)],
            "config.yaml",
            "llm:\n  model: ollama/b\ntools:\n  shell: hunter2\n",
            "line 4: `tools.shell` must be true or false",
        ),
        (
            &[],
            "config.yaml",
            "llm:\n  model: openai/b\n  api_base: ${UNSET}/v1\n",
            "line 3: `llm.api_base` needs the variable UNSET",
        ),
        (
            &[("config.yaml", STRANGECLAW)],
            "secrets.yaml",
            "credentials:\n  a: hunter2\n",
            "line 2: `credentials.a` must be a table",
        ),
        (&sound_agent, "agents/b/config/engine.toml", "[a]\n\napiKey = hunter2\n", "line 3"),
        (
            &sound_agent,
            "agents/b/config/cron.toml",
            &job("{ cron = '61 * * * *' }"),
            "line 4: `jobs.schedule` cannot be used",
        ),
        (
            &sound_agent,
            "agents/b/config/conditions.toml",
            "[blocks.a]\nwhen = 'discord:dms'",
            "line 2: `blocks.a.when` must be",
        ),
        (
            &sound_agent,
            "agents/b/config/sandbox.toml",
            "[[mounts]]\nsource = '/usr'\ntarget = '../etc'",
            "line 3",
        ),
        (&sound_agent, "agents/b/blocks/soul.md", "\n+++\ndescription = open\n+++\n", "line 3"),
        (
            &sound_project,
            "config.conf",
            "# Sizes\nDEFAULT_CPUS=2\nDEFAULT_MEMORY=lots\n",
            "line 3: `DEFAULT_MEMORY` must be",
        ),
        (&sound_project, "config.conf", "A=1\nB=\"open\nC=2\n", "line 2: a quote"),
        (&sound_project, "projects/b/gh-watcher.json", "", "line 1: EOF"),
        (&sound_project, "packages.txt", "# Ours\rjq\r--force\r", "line 3"),
        (&sound_project, "projects/b/agents.json", "{\n\"agents\": [\n\"a\",\n]}", "line 4"),
        (
            &sound_project,
            "projects/b/git-config.json",
            "{\"repositories\": [\n\n{\"name\": \"../up\", \"url\": \"a:b\"}]}",
            "line 3",
        ),
    ] {
        let rig = Rig::plain();
        source(&rig, &[others, &[(name, text)]].concat());
        let ran =
            import(&rig, &[]).exited(2).printed("").said(&[&format!("old/{name} is not valid"), complaint]);
        assert!(!ran.stderr.contains("hunter2"), "{ran:?}");
        assert_eq!(state(&rig, &rig.data), "");
    }
    let rig = Rig::plain();
    import(&rig, &[]).exited(2).said(&["could not open the folder"]);
    source(&rig, &[("notes.txt", "")]);
    import(&rig, &[]).exited(2).said(&["is not a strangeClaw, CireilClaw or Agent Foundry folder"]);
}

#[test]
fn a_person_is_asked_once_and_a_late_failure_takes_all_back() {
    let rig = Rig::plain();
    rig.config("# Mine.\n");
    let config = format!("{STRANGECLAW}telegram:\n  token: {TELEGRAM_TOKEN}\n");
    let old = source(&rig, &[("config.yaml", &config), ("skills/tidy/SKILL.md", SKILL)]);
    let ask = || {
        let terminal = Terminal::run(rig.command(&["import", old.to_str().unwrap()]));
        terminal.wait_for("Create all that?");
        terminal
    };
    let (before, terminal) = (state(&rig, &rig.data), ask());
    terminal.press("n\n");
    terminal.exited(1);
    assert_eq!(state(&rig, &rig.data), before);

    // The skill is the last thing to be put in place.
    let terminal = ask();
    write(&rig.data.join("skills/tidy/SKILL.md"), "Mine.");
    let before = state(&rig, &rig.data);
    terminal.press("y\n");
    assert_holds(&terminal.exited(1), &["nothing was imported"]);
    assert_eq!(state(&rig, &rig.data), before);

    let terminal = ask();
    terminal.press("y\n");
    terminal.exited(0);
    assert_holds(&read(&rig, "agents/strangeclaw/agent.toml"), &["allow = []"]);
}

#[test]
fn a_cireilclaw_agent_keeps_its_memory_its_model_and_no_more_than_its_tools() {
    let rig = Rig::plain();
    let script = "cat memories/diary.md notes.txt /workspace/docs/manual; echo x > /workspace/docs/new; ls; cat memories/stolen";
    let (ada_s, bob_s) = (
        Server::script(vec![shell(script), say("Done.")]).unwrap(),
        Server::script(vec![say("Hi.")]).unwrap(),
    );
    write(&rig.outside("docs/manual"), "the manual\n");
    write(&rig.outside("private"), "not for agents\n");
    let sandbox = format!(
        "[bwrap]\nbinaries = ['cat']\n[[mounts]]\nsource = '{}'\ntarget = 'docs'\nmode = 'ro'",
        rig.outside("docs").display()
    );
    let old = source(
        &rig,
        &[
            ("agents/ada/core.md", "You are Ada."),
            (
                "agents/ada/blocks/soul.md",
                "\u{feff}+++\r\ndescription = \"Who I am\"\r\n+++\r\nI like walnuts.\r\n",
            ),
            ("agents/ada/memories/diary.md", "dear diary\n"),
            ("agents/ada/workspace/notes.txt", "some notes\n"),
            ("agents/ada/skills/tidy/SKILL.md", SKILL),
            ("agents/ada/config/engine.toml", &engine(&ada_s, KEY)),
            ("agents/ada/config/tools.toml", "read-skill = true\nwrite = false\n[exec]\nenabled = true"),
            ("agents/ada/config/sandbox.toml", &sandbox),
            ("agents/ada/config/plugins.toml", ""),
            ("agents/Bob B\u{1b}[2J/core.md", "You are Bob."),
            ("agents/Bob B\u{1b}[2J/config/engine.toml", &engine(&bob_s, "bob-s-own-key")),
            ("agents/Bob B\u{1b}[2J/config/tools.toml", "read = true\n[exec]\ntimeout = 5000"),
        ],
    );
    // An import that was killed has left this draft.
    write(&rig.data.join("agents/.import-ada/agent.toml"), "model = 'default/coder'");
    rig.config("[sandbox]\nbackend = 'host'\n[network]\nmode = 'open'");
    std::os::unix::fs::symlink(rig.outside("private"), old.join("agents/ada/memories/stolen")).unwrap();
    let ran = import(&rig, &[]).succeeded();
    assert_holds(
        &ran.stdout,
        &["memories/stolen: links", "plugins.toml: its plugins", "exec.timeout", "model default/coder"],
    );
    assert!(!ran.stdout.contains('\u{1b}'));
    assert_only_in_the_store(&rig, &ran, &[KEY, "bob-s-own-key"]);

    assert_holds(
        &read(&rig, "agents/Bob-B-2J/agent.toml"),
        &["plugins = []", "mode = \"ask\"", "backend = \"bwrap\""],
    );
    let chat = |agent| Ran::fed(&mut rig.command(&["chat", "--agent", agent]), b"go").succeeded();
    chat("ada");
    chat("Bob-B-2J");
    let (ada, bob) = (ada_s.requests().remove(1), bob_s.requests().remove(0));
    assert_holds(&ada.text(), &["You are Ada.", "> Who I am\\n\\nI like walnuts.", "Tidies the barn."]);
    assert_holds(
        &ada.text(),
        &[
            "dear diary",
            "some notes",
            "the manual",
            "Read-only file system",
            "ls: Permission denied",
            "stolen: No such file",
        ],
    );
    let tools = |request: &testkit::Request| {
        Vec::from_iter(
            request.json()["tools"]
                .as_array()
                .unwrap()
                .iter()
                .map(|tool| tool["function"]["name"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(tools(&ada), ["shell", "ask", "plan", "skill", "no_response"]);
    assert_eq!(tools(&bob), ["read", "ask", "plan", "no_response"]);
    assert_eq!(
        [&ada, &bob].map(|request| request.header("authorization").unwrap()),
        [&format!("Bearer {KEY}"), "Bearer bob-s-own-key"]
    );
}

#[test]
fn on_discord_it_hears_and_shows_only_what_it_did_and_its_routines_run() {
    let (rig, discord) = (Rig::plain(), Discord::start());
    let look = || shell("cat memories/*.md memories/*/* memories/*/*/* plans/*");
    let model = Server::script(vec![look(), say("Done."), look(), say("Done.")]).unwrap();
    let conditions = "[blocks.here]\nwhen = 'discord:channel:HERE'\n[blocks.there]\nwhen = 'discord:channel:999'\n\
        [blocks.club]\nwhen = 'discord:guild:5'\n[blocks.own]\nwhen = 'discord:dm'\n[blocks.safe]\nwhen = ['discord:guild:5', '!discord:nsfw']\nmode = 'and'\n\
        [memories.'/club/']\nwhen = 'discord:guild:5'\naction = 'allow'\n[memories.'/club/board/']\nwhen = '!tui'\naction = 'deny'\n\
        [workspace.'/plans/']\nwhen = ['discord:guild:5', 'discord:channel:HERE']\nmode = 'and'\naction = 'allow'";
    let cron = format!(
        "[[jobs]]\nid = 'Say hello'\nprompt = 'Look around.'\nschedule = {{ at = '{}' }}\n\
        [[jobs]]\nid = 'off'\nenabled = false\nprompt = 'Never.'\nschedule = {{ every = 1 }}",
        jiff::Timestamp::now()
    );
    let channel = format!("token = '{TOKEN}'\nownerId = '1'\n[access]\nmode = 'allowlist'\nusers = ['2']");
    let marked = [
        "blocks/conditional/club.md",
        "blocks/conditional/own.md",
        "blocks/conditional/safe.md",
        "blocks/conditional/unused.md",
        "memories/diary.md",
        "memories/club/list.md",
        "memories/club/board/minutes.md",
        "workspace/plans/next.md",
        "blocks/conditional/here.md",
        "blocks/conditional/there.md",
    ];
    marked
        .iter()
        .for_each(|name| drop(source(&rig, &[(&format!("agents/ada/{name}"), &format!("<{name}>"))])));
    source(
        &rig,
        &[
            ("config/engine.toml", &engine(&model, KEY)),
            ("agents/ada/config/tools.toml", "exec = true"),
            ("agents/ada/config/sandbox.toml", "bwrap.binaries = ['cat']"),
            ("agents/ada/config/conditions.toml", &conditions.replace("HERE", &CHANNEL.to_string())),
            ("agents/ada/config/cron.toml", &cron),
            ("agents/ada/config/channels/discord.toml", &channel),
        ],
    );
    let ran = import(&rig, &[]).succeeded();
    assert_holds(&ran.stdout, &["off of ada: it was switched off", "blocks/safe.md of ada: no chat sees it"]);
    assert_only_in_the_store(&rig, &ran, &[TOKEN]);

    let _service = serve_at(&rig, "ada", "discord", &discord.url);
    let seen_once_answered_in = |channel: u64| {
        wait_until("it has answered", || {
            !discord.calls(&format!("POST /channels/{channel}/messages")).is_empty()
        });
        let request = model.requests().pop().unwrap().text();
        Vec::from_iter(marked.into_iter().filter(|name| request.contains(&format!("<{name}>"))))
    };
    assert_eq!(seen_once_answered_in(101), [marked[4]]);
    wait_until("it is connected", || !discord.calls("PUT /applications").is_empty());
    discord.write(2, 102, "in private", json!({}));
    discord.write(66, CHANNEL, "<@99> from a stranger", json!({}));
    discord.write(2, CHANNEL, "<@99> in the club", json!({}));
    assert_eq!(seen_once_answered_in(CHANNEL), [marked[0], marked[5], marked[7], marked[8]]);
    assert_holds(&read(&rig, "service/log"), &["user 2 in discord:dm:2 is not", "user 66 in"]);
    assert_eq!(model.requests().len(), 4);
}

#[test]
fn each_of_the_owner_s_chats_keeps_its_own_conditions_and_none_gets_the_config_s_mounts() {
    let (rig, discord) = (Rig::plain(), Discord::start());
    write(&rig.outside("mine/file"), "<mine>");
    rig.config(&format!("sandbox.mounts = ['{}']", rig.outside("mine").display()));
    let look = format!("cat memories/*.md memories/*/* notes {}", rig.outside("mine/file").display());
    let model = Server::script((0..3).flat_map(|_| [shell(&look), say("Done.")]).collect()).unwrap();
    let marked = [
        "blocks/conditional/tui.md",
        "blocks/conditional/dm.md",
        "blocks/conditional/internal.md",
        "blocks/conditional/other.md",
        "memories/diary.md",
        "memories/desk/list.md",
        "workspace/notes",
        "mine",
    ];
    for name in &marked[..7] {
        source(&rig, &[(&format!("agents/ada/{name}"), &format!("<{name}>"))]);
    }
    let conditions = "[blocks]\ntui.when = 'tui'\ndm.when = 'discord:dm'\ninternal.when = 'internal'\nother.when = 'discord:dm:555'\n\
        [memories.'/desk/']\nwhen = 'tui'\naction = 'allow'";
    let cron = format!("[[jobs]]\nid = 'j'\nprompt = 'Look.'\nschedule.at = '{}'", jiff::Timestamp::now());
    source(
        &rig,
        &[
            ("config/engine.toml", &engine(&model, KEY)),
            ("agents/ada/config/tools.toml", "exec = true"),
            ("agents/ada/config/sandbox.toml", "bwrap.binaries = ['cat']"),
            ("agents/ada/config/conditions.toml", conditions),
            ("agents/ada/config/cron.toml", &cron),
            ("agents/ada/config/channels/discord.toml", &format!("token = '{TOKEN}'\nownerId = '1'")),
        ],
    );
    import(&rig, &[]).succeeded();
    let seen = || {
        let request = model.requests().pop().unwrap().text();
        Vec::from_iter(marked.into_iter().filter(|name| request.contains(&format!("<{name}>"))))
    };
    let until_answered =
        |count| wait_until("it has answered", || discord.calls("POST /channels/101/messages").len() == count);

    let _service = serve_at(&rig, "ada", "discord", &discord.url);
    until_answered(1);
    assert_eq!(seen(), [marked[2], marked[4], marked[6]]);
    wait_until("it is connected", || !discord.calls("PUT /applications").is_empty());
    discord.write(1, 101, "look", json!({}));
    until_answered(2);
    assert_eq!(seen(), [marked[1], marked[4], marked[6]]);
    Ran::fed(&mut rig.command(&["chat", "--agent", "ada"]), b"look").succeeded();
    assert_eq!(seen(), [marked[0], marked[4], marked[5], marked[6]]);
}

#[test]
fn a_foundry_project_comes_up_with_its_clone_and_none_of_its_logins() {
    let mut web = Web::new(Rig::new(), "", "");
    web.flags.clear();
    web.sh("git clone -q --bare . ../site/repo.git");
    let key = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEgcmVhbCBrZXk\n-----END OPENSSH PRIVATE KEY-----\n";
    write(&web.outside("id_outside"), &key.replace("bm90", "b3du"));
    let url = web.spell("API/git/repo.git").replace("://", "://me:clone-token-5e1c@");
    let over_ssh = json!({ "repositories": [
        { "url": "git@api.example.test:acme/api.git", "ssh_key": "deploy" },
    ] });
    let outside = json!({ "repositories": [
        { "url": "git@git.example.test:acme/ui.git", "ssh_key": "../../../id_outside" },
    ] });
    let watcher = json!({ "watched_repos": ["acme/api"], "github_token_file": "./.ralph/pat.md", "poll_interval": 90, "agent_type": "codex" });
    source(
        &web,
        &[
            ("config.conf", "DEFAULT_CPUS=$(touch ran)\nDEFAULT_MEMORY=\"${MEMORY:-2048}\" # MB\n"),
            ("packages.txt", "# none\n"),
            (
                "projects/shop/git-config.json",
                &json!({ "repositories": [{ "name": "app", "url": url, "branch": "main" }] }).to_string(),
            ),
            ("projects/shop/gh-watcher.json", &watcher.to_string()),
            ("projects/shop/overview.md", "A shop.\n"),
            ("projects/shop/steading.toml", "[network]\nmode = 'open'"),
            ("projects/shop/.ralph/PROMPT.md", "Build it.\n"),
            ("projects/shop/.ralph/pat.md", "watcher-token-77\n"),
            ("projects/shop/.codex/auth.json", "{}"),
            ("projects/shop/.claude/settings.json", "{\"env\": {\"ANTHROPIC_API_KEY\": \"sk-ant\"}}"),
            ("projects/api/git-config.json", &over_ssh.to_string()),
            ("projects/api/deploy", key),
            ("projects/ui/git-config.json", &outside.to_string()),
        ],
    );
    let ran = import(&web, &[]).succeeded();
    assert_holds(
        &ran.stdout,
        &[
            "DEFAULT_CPUS (line 1: it would run a command",
            "id_outside is not a file in the project",
            ".codex/auth.json",
        ],
    );
    assert_only_in_the_store(&web, &ran, &["clone-token-5e1c", "watcher-token-77", "bm90IGEgcmVhbCBrZXk"]);
    assert!(!read(&web, "secrets.json").contains("b3du") && !web.project.join("ran").exists());
    assert_holds(
        &web.steading(&["secret", "ls"]).stdout,
        &["GET,POST ssh://git@api.example.test/acme/api.git\n  push refs/heads/agent/**"],
    );
    assert_holds(
        &read(&web, "config.toml"),
        &[
            "trigger = \"!ralph\"",
            "poll_seconds = 90",
            "agent = \"codex\"",
            "token = { secret = \"watch-token\" }",
        ],
    );
    let settings = read(&web, "projects/shop/steading.toml");
    assert_holds(&settings, &["context = [\"overview.md\"]", "memory = \"2048 MiB\""]);
    if settings.contains("firecracker") {
        return crate::rig::skip("the project would start a VM");
    }

    // It stands for the host's ssh, and serves whoever has the key.
    let upload = format!("git upload-pack {}", web.outside("site/repo.git").display());
    web.fake_program(
        "ssh",
        &format!("grep -qs bm90IGEg $(printf '%s\\n' \"$@\" | grep -o '/proc/[a-z0-9/]*') && exec {upload}"),
    );
    for name in ["shop", "api"] {
        Ran::of(web.command(&["up", name]).current_dir(web.data.join("projects").join(name))).succeeded();
    }
    web.steading(&["exec", "--in", "api", "--", "cat", "api/README"]).succeeded().printed("hello\n");
    let listing =
        "cat app/README overview.md; find . -name app -prune -o -name .git -prune -o -type f -print | sort";
    web.steading(&["exec", "--in", "shop", "--", "sh", "-c", listing])
        .succeeded()
        .printed("hello\nA shop.\n./.ralph/PROMPT.md\n./overview.md\n./steading.toml\n");
}
