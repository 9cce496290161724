//! Plugins that are packages, installed by the real npm and pip from a registry that the user's own settings name.

use serde_json::json;
use testkit::{calls, say};

use crate::rig::{Rig, write};
use crate::toolchains::with_real;
use crate::web::Web;

/// Its one tool says whether it can reach the registry.
const NODE_SERVER: &str = r#"#!/usr/bin/env node
require('readline').createInterface({ input: process.stdin }).on('line', async (line) => {
  const { id, method } = JSON.parse(line);
  const result = {
    initialize: async () => ({ protocolVersion: '2024-11-05', capabilities: { tools: {} }, serverInfo: { name: 'n', version: '1' } }),
    'tools/list': async () => ({ tools: [{ name: 'reach', inputSchema: { type: 'object' } }] }),
    'tools/call': async () => ({ content: [{ type: 'text', text: await fetch('API/x').then((got) => `${got.status}`, () => 'closed') }] }),
  }[method];
  if (result) console.log(JSON.stringify({ jsonrpc: '2.0', id, result: await result() }));
});"#;

fn result_of(web: &mut Web, tool: &str, arguments: serde_json::Value) -> String {
    let config = web.config_text();
    let _server = web.model("openai", &config, vec![calls(&[(tool, arguments)]), say("Done.")]);
    web.steading(&["run", "task"]).succeeded();
    web.config(&config);
    web.results().remove(0)
}

fn downloads(web: &Web, ending: &str) -> usize {
    web.site.requests().iter().filter(|request| request.path.ends_with(ending)).count()
}

#[test]
fn an_npm_package_is_installed_once_and_only_npx_keeps_the_registry() {
    let Some(rig) = with_real(Rig::new(), "npm") else { return };
    let mut web = Web::new(rig, "", "");
    web.flags.clear();
    let mut package =
        json!({ "name": "steading-probe", "version": "1.0.0", "bin": { "steading-probe": "index.js" } });
    write(&web.outside("site/source/package.json"), &package.to_string());
    write(&web.outside("site/source/index.js"), &web.spell(NODE_SERVER));
    web.sh("cd ../site; npm pack --silent ./source");
    package["dist"] = json!({ "tarball": web.spell("API/files/steading-probe-1.0.0.tgz") });
    let index = json!({ "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": package } });
    write(&web.outside("site/steading-probe"), &index.to_string());
    let registry = web.spell("API/files/");
    web.set("npm_config_registry", registry);

    web.steading(&["plugin", "add", "absent", "--npm", "steading-absent"])
        .exited(1)
        .said(&["could not install steading-absent", "404"]);
    web.steading(&["plugin", "add", "own", "--npm", "steading-probe"]).succeeded();
    assert_eq!(result_of(&mut web, "own__reach", json!({})), "closed");
    assert_eq!(downloads(&web, ".tgz"), 1);

    web.steading(&["plugin", "add", "fetched", "--", "npx", "-y", "steading-probe"]).succeeded();
    assert_eq!(result_of(&mut web, "fetched__reach", json!({})), "200");
}

#[test]
fn a_python_package_is_installed_once_and_its_program_is_found() {
    let Some(rig) = with_real(Rig::new(), "pip3") else { return };
    let mut web = Web::new(rig, "", "");
    web.flags.clear();
    let files = [
        ("probe.py", concat!(include_str!("plugin.py"), "main = sys.exit\n")),
        ("steading_probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: steading-probe\nVersion: 1\n"),
        (
            "steading_probe-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("steading_probe-1.dist-info/entry_points.txt", "[console_scripts]\nprobe-server = probe:main\n"),
        ("steading_probe-1.dist-info/RECORD", ""),
    ];
    files.iter().for_each(|(name, text)| write(&web.outside("site/source").join(name), text));
    write(
        &web.outside("site/steading-probe/index.html"),
        r#"<a href="steading_probe-1-py3-none-any.whl">probe</a>"#,
    );
    web.sh("cd ../site/source; python3 -m zipfile -c ../steading-probe/steading_probe-1-py3-none-any.whl *");
    let index = web.spell("API/files");
    web.set("PIP_INDEX_URL", index);

    web.steading(&["plugin", "add", "own", "--pip", "steading-probe"]).succeeded();
    let installing = downloads(&web, ".whl");
    let script = web.spell(
        "curl -so /dev/null -w '%{http_code} ' API/files/steading-probe/; touch /package/new 2>&1 | grep -o Read-only",
    );
    assert_eq!(result_of(&mut web, "own__sh", json!({ "script": script })), "403 Read-only");
    assert_eq!(downloads(&web, ".whl"), installing);
}
