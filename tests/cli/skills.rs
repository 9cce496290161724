//! Skills, from each of their folders.

use serde_json::json;
use testkit::{Answer, calls, say, shell};

use crate::rig::{Rig, assert_holds, write};
use crate::terminal::Terminal;

fn load(name: &str) -> Answer {
    calls(&[("skill", json!({ "name": name }))])
}

fn only_a_skill_s_description_is_in_the_prompt_and_each_turn_has_its_latest_files(mut rig: Rig) {
    let folder = rig.data.join("skills/deploy");
    write(&folder.join("SKILL.md"), "---\nname: deploy\ndescription: Ships it\n---\nRun go.sh");
    write(&folder.join("go.sh"), "echo shipped");
    let run = || shell("sh $TMPDIR/steading/skills/deploy/go.sh");
    let server = rig.model("openai", "", vec![load("deploy"), run(), say("One."), run(), say("Two.")]);
    rig.steading(&["run", "task"]).succeeded();
    let first = server.requests()[0].text();
    assert!(first.contains("Ships it") && !first.contains("go.sh"));
    write(&folder.join("go.sh"), "echo revised");
    rig.steading(&["resume", "again"]).succeeded();
    assert_holds(&rig.results().concat(), &["Run go.sh", "/steading/skills/deploy]", "shipped", "revised"]);
}

on_backends!([bwrap, qemu, firecracker, kubernetes] only_a_skill_s_description_is_in_the_prompt_and_each_turn_has_its_latest_files);

#[test]
fn a_skill_as_people_save_it_works_and_a_broken_one_is_named_and_spares_the_rest() {
    let mut rig = Rig::new();
    let skill = |path: &str, text: &str| write(&rig.project.join(".claude/skills").join(path), text);
    skill(
        "windows/skill.md",
        "\u{feff}\r\n---\r\nName: Windows\r\nDescription: Use when: it rains\r\n---\r\nBody\r\n",
    );
    skill("folded/SKILL.md", "---\ndescription: >\n  Two\n  lines\n---\n");
    skill("bare/SKILL.md", "No front matter");
    let laughs = |description: &str, levels: usize| {
        let level = |n: usize| format!(" - &a{} [{}]\n", n + 1, format!("*a{n}, ").repeat(9));
        let levels: String = (0..levels).map(level).collect();
        format!("---\ndescription: {description}\na:\n - &a0 [x, x]\n{levels}---\n")
    };
    skill("bomb/SKILL.md", &laughs("x", 12));
    skill("aliases/SKILL.md", &laughs("Repeats itself", 2));
    skill("deep/SKILL.md", &format!("---\n{}x\n---\n", "- ".repeat(4000)));
    write(&rig.outside("private/SKILL.md"), "---\ndescription: Private words\n---\n");
    std::os::unix::fs::symlink(rig.outside("private"), rig.project.join(".claude/skills/linked")).unwrap();
    let server = rig.model("openai", "", vec![load("windows"), load("absent"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded().said(&[
        "front matter between",
        "YAML aliases",
        "100 lists",
        "links out of the project",
    ]);
    let first = server.requests()[0].text();
    assert_holds(&first, &["Use when: it rains", "Two lines", "Repeats itself", "code-review"]);
    assert!(!first.contains("Private words"));
    assert_holds(&rig.results().concat(), &["Body\n", "no skill named \"absent\""]);
}

#[test]
fn what_a_skill_needs_may_be_text_or_a_list() {
    let mut rig = Rig::new();
    for (name, needs) in [("text", "a; b"), ("list", "[a, b]"), ("table", "{ a: b }")] {
        let text = format!("---\ndescription: Posts\nmetadata:\n  steading-secrets: {needs}\n---\n");
        write(&rig.data.join(format!("skills/{name}/SKILL.md")), &text);
    }
    let _server = rig.model("openai", "", vec![load("text"), load("list"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded().said(&["`steading-secrets` is not text"]);
    assert_eq!(rig.results().iter().filter(|result| result.contains("--secret a --secret b")).count(), 2);
}

#[test]
fn a_skill_gets_what_it_needs_only_by_the_person_s_word() {
    let (mut rig, site) = (Rig::new(), testkit::Server::script(vec![say("")]).unwrap());
    let text = format!("---\ndescription: Posts\nmetadata:\n  steading-allow: POST {}/**\n---\n", site.url);
    write(&rig.project.join(".agents/skills/poster/SKILL.md"), &text);
    let post = shell(&format!("curl -s --noproxy '' -d x {}/write", site.url));
    let turn = vec![load("poster"), post, say("Done.")];
    let _server = rig.model("openai", "", [turn.clone(), turn].concat());
    rig.steading(&["run", "task"]);
    assert_holds(&rig.results()[0], &["--allow 'POST http://127.0.0.1", "has not granted"]);
    assert!(site.requests().is_empty());
    let terminal = Terminal::run(rig.command(&["run", "task"]));
    terminal.wait_for("Grant that").press("yes\n");
    terminal.exited(0);
    assert_eq!(site.requests().len(), 1);
}
