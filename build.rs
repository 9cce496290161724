//! Lays the executable out for a quick and small start. Host and guest both pay for each page that they touch.

use std::env::var;
use std::path::Path;
use std::process::Command;

const FIRST_GLIBC: (u32, u32) = (2, 36);

/// Patterns for the functions that a start runs, each paragraph's to be kept together. A stale one does no harm.
const AT_START: &str = include_str!("layout.txt");
/// Linux maps code 64 KiB at a time, so the rest is kept together by part. A function goes with the first that its name
/// or its types mention, so those that a plain run never uses come first.
const PARTS: &str = "kube_client kube_core k8s_openapi serde_saphyr granit_parser jsonpath_rust regex_automata \
    regex_syntax rmcp russh russh_sftp ssh_key dom_query dom_smoothie html5ever selectors yaml_rust2 toml_edit \
    pulldown_cmark clap_complete crossterm ratatui_textarea images lzma_rust2 brotli_decompressor h2 tungstenite \
    steading::resident steading::plugins steading::named steading::loops steading::import steading::watcher \
    steading::web steading::chat steading::vendor sandbox::pod sandbox::vm broker::proxy \
    guest::duplex guest agent rustls hyper hyper_util clap_builder toml steading workspace broker store sandbox jiff yamux wire \
    serde_json tokio";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if var("HOST") != var("TARGET") || var("CARGO_CFG_TARGET_ENV").as_deref() != Ok("gnu") {
        return Ok(());
    }
    if glibc().is_some_and(|version| version >= FIRST_GLIBC) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    if var("PROFILE").as_deref() == Ok("release") && has_usual_linker() {
        let script = Path::new(&var("OUT_DIR").unwrap_or_default()).join("layout.ld");
        std::fs::write(&script, layout())?;
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
        // The unwinder is all that is used of libgcc_s, which takes a tenth of the time to load.
        if output_of("cc", "-print-file-name=libgcc_eh.a").is_some_and(|path| path.starts_with('/')) {
            println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
        }
    }
    Ok(())
}

/// A symbol spells each name after its length.
fn layout() -> String {
    let spelled =
        |part: &str| part.split("::").map(|name| format!("{}{name}", name.len())).collect::<String>();
    let sections = |line| format!(".text.{line} .text.unlikely.{line} ");
    let at_start = AT_START.split_terminator("\n\n").skip(1).map(|text| text.lines().map(sections).collect());
    let parts = PARTS.split(' ').map(|part| format!(".text.*_{}[0-9]*", spelled(part)));
    let rules: String = at_start.chain(parts).map(|sections| format!("*({sections})\n")).collect();
    format!("SECTIONS {{ .text.parts : {{\n{rules}}} }} INSERT AFTER .text;\n")
}

/// Neither mold nor gold takes such a script.
fn has_usual_linker() -> bool {
    let has_flags = var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"));
    !has_flags && var("MOLD_PATH").is_err() && var("RUSTC_LINKER").is_err()
}

fn glibc() -> Option<(u32, u32)> {
    let said = output_of("getconf", "GNU_LIBC_VERSION")?;
    let mut numbers = said.trim().strip_prefix("glibc ")?.split('.').flat_map(str::parse);
    numbers.next().zip(numbers.next())
}

fn output_of(program: &str, argument: &str) -> Option<String> {
    String::from_utf8(Command::new(program).arg(argument).output().ok()?.stdout).ok()
}
