//! MCP's reference servers and its Python library. `scripts/test-vendors` installs them, and runs these.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};
use testkit::{calls, say};

use crate::rig::{Rig, assert_holds, free_port, wait_until, write};

fn installed(path: &str) -> String {
    PathBuf::from(std::env::var_os("STEADING_VENDORS").unwrap()).join(path).display().to_string()
}

fn results(rig: &mut Rig, config: &str, made: &[(&str, Value)]) -> Vec<String> {
    let _server = rig.model("openai", config, vec![calls(made), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    rig.results()
}

#[test]
#[ignore = "`scripts/test-vendors` runs it"]
fn everything_answers_with_text_images_and_errors_and_has_no_secret() {
    let config =
        format!("[plugins.all]\ncommand = ['{}']", installed("node_modules/.bin/mcp-server-everything"));
    let made = [
        ("all__get-sum", json!({ "a": 2, "b": 40 })),
        ("all__get-tiny-image", json!({})),
        ("all__echo", json!({})),
        ("all__get-env", json!({})),
        ("all__trigger-long-running-operation", json!({ "duration": 0.2, "steps": 2 })),
    ];
    let results = results(&mut Rig::new(), &config, &made);
    for (result, expected) in
        results.iter().zip(["42", "[an image, image/png]", "Error", "/state", "completed"])
    {
        assert_holds(result, &[expected]);
    }
    assert!(results.len() == 5 && !results[3].contains("sk-test"));
}

#[test]
#[ignore = "`scripts/test-vendors` runs it"]
fn filesystem_has_only_what_is_granted_even_when_it_is_told_to_serve_everything() {
    let mut rig = Rig::new();
    let (diary, shared, made) =
        (rig.home.join("diary"), rig.outside("shared/note"), rig.project.join("made"));
    [&diary, &shared].into_iter().for_each(|file| write(file, "words"));
    let script = installed("node_modules/@modelcontextprotocol/server-filesystem/dist/index.js");
    let config = format!(
        "[plugins.fs]\ncommand = ['node', '{script}', '/']\nworkspace = 'write'\nmounts = ['{}']",
        rig.outside("shared").display()
    );
    let read = |path| ("fs__read_text_file", json!({ "path": path }));
    let put = |path| ("fs__write_file", json!({ "path": path, "content": "new" }));
    let results = results(&mut rig, &config, &[read(&diary), read(&shared), put(&shared), put(&made)]);
    assert!(
        results[0].contains("ENOENT") && results[1] == "words" && results[2].contains("EROFS"),
        "{results:?}"
    );
    assert_holds(&rig.steading(&["diff"]).stdout, &["made", "+new"]);
}

#[test]
#[ignore = "`scripts/test-vendors` runs it"]
fn python_s_work_from_a_virtual_environment_and_over_http() {
    let mut rig = Rig::new();
    let (python, script) = (installed("python/bin/python"), rig.outside("sdk_plugin.py"));
    write(&script, include_str!("sdk_plugin.py"));
    let port = free_port();
    let mut remote = rig.program("timeout");
    remote
        .args(["120", &python])
        .arg(&script)
        .arg(port.to_string())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut remote = remote.spawn().unwrap();
    wait_until("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let config = format!(
        "[plugins]\ntime.command = ['{}']\nnear.command = ['{python}', '{}']\nfar.url = 'http://127.0.0.1:{port}/mcp'",
        installed("python/bin/mcp-server-time"),
        script.display()
    );
    let (sum, zones) = (
        json!({ "a": 2, "b": 40 }),
        json!({ "source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo" }),
    );
    let results = results(
        &mut rig,
        &config,
        &[("near__add", sum.clone()), ("far__add", sum), ("time__convert_time", zones)],
    );
    crate::processes::signal(&remote, rustix::process::Signal::TERM);
    remote.wait().unwrap();
    assert_eq!(results[..2], ["42", "42"]);
    assert_holds(&results[2], &["21:00"]);
}
