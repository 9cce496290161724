//! Writes `layout.txt`: the functions that a start runs, which the linker is to put side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Error;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use elf::ElfBytes;
use elf::endian::AnyEndian;
use serde_json::json;
use testkit::Server;

use crate::scene::{STEADING, Scene, time};

const HEADING: &str = "# Generated, for build.rs. docs/performance.md says how.\n\n";
/// What follows tells few functions apart.
const PATTERN_BYTES: usize = 100;
/// On x86-64: where an executable is loaded without randomisation, a breakpoint, and where ptrace has `rip`.
const BASE: u64 = 0x5555_5555_4000;
const BREAKPOINT: u8 = 0xcc;
const NEXT_INSTRUCTION: u64 = 16 * 8;

/// By address, each with its symbol and its first byte.
type Functions<'a> = BTreeMap<u64, (&'a str, u8)>;

#[derive(Default)]
struct Calls {
    guest: BTreeSet<String>,
    host: BTreeSet<String>,
}

pub fn record(scene: &Scene) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "this needs an x86-64 processor");
    let server = Server::answering(|request| match request.json()["messages"].as_array().map(Vec::len) {
        Some(2) => testkit::calls(&[("shell", json!({ "command": "echo" }))]),
        _ => testkit::say("Done."),
    })?;
    scene.model("openai", &server.url)?;
    let executable = fs_err::read(STEADING)?;
    let functions = functions(&executable)?;
    let calls_of = |script: &str| {
        let mut shell = scene.command("sh", &scene.small);
        // A first run also makes the log.
        time(shell.args(["-ec", script, STEADING]))?;
        trace(&mut shell, &functions)
    };
    let (command, task) = (calls_of("$0 exec echo")?, calls_of("$0 run task")?);
    // A guest takes this copy as that of a VM takes its project.
    let copy = calls_of("$0 up box; $0 cp src box:/tmp; $0 rm --force box")?;
    // A VM pays most for a page, so what its guest runs comes first, and by itself.
    let (mut text, mut placed) = (HEADING.to_owned(), BTreeSet::new());
    for paragraph in [command.guest, copy.guest, task.guest, &command.host | &task.host] {
        text.extend(paragraph.difference(&placed).flat_map(|line| [line, "\n"]).chain(["\n"]));
        placed.extend(paragraph);
    }
    Ok(fs_err::write(concat!(env!("CARGO_MANIFEST_DIR"), "/layout.txt"), text)?)
}

fn functions(executable: &[u8]) -> Result<Functions<'_>> {
    let file = ElfBytes::<AnyEndian>::minimal_parse(executable)?;
    let (symbols, names) = file.symbol_table()?.context("it needs CARGO_PROFILE_RELEASE_STRIP=false")?;
    let mut functions = Functions::new();
    for symbol in symbols.iter().filter(|symbol| symbol.st_symtype() == elf::abi::STT_FUNC) {
        let name = names.get(symbol.st_name as usize)?;
        if name.starts_with("_R") {
            let section =
                file.section_headers().context("it has no sections")?.get(symbol.st_shndx.into())?;
            let first = executable[(symbol.st_value - section.sh_addr + section.sh_offset) as usize];
            functions.insert(BASE + symbol.st_value, (name, first));
        }
    }
    Ok(functions)
}

/// Follows every process that `command` starts. Each function has a breakpoint until its first call.
fn trace(command: &mut Command, functions: &Functions<'_>) -> Result<Calls> {
    // SAFETY: no request below has the kernel write to our memory.
    let ask = |request, thread: libc::pid_t, address: u64, word: i64| unsafe {
        libc::ptrace(request, thread, address, word)
    };
    // SAFETY: the closure only makes system calls.
    let first = unsafe {
        command.pre_exec(move || {
            libc::personality(libc::ADDR_NO_RANDOMIZE as _);
            if ask(libc::PTRACE_TRACEME, 0, 0, 0) == 0 { Ok(()) } else { Err(Error::last_os_error()) }
        })
    };
    let first = first.spawn()?.id() as libc::pid_t;
    let forks = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
    let (inode, mut calls, mut status) = (fs_err::metadata(STEADING)?.ino(), Calls::default(), 0);
    // SAFETY: the status outlives the call.
    while let thread @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::__WALL) } {
        if !libc::WIFSTOPPED(status) {
            ensure!(thread != first || status == 0, "{command:?} failed");
            continue;
        }
        ask(libc::PTRACE_SETOPTIONS, thread, 0, (forks | libc::PTRACE_O_TRACEEXEC).into());
        let (signal, event, process) = (libc::WSTOPSIG(status), status >> 16, format!("/proc/{thread}"));
        let address = (ask(libc::PTRACE_PEEKUSER, thread, NEXT_INSTRUCTION, 0) as u64).wrapping_sub(1);
        if event == libc::PTRACE_EVENT_EXEC && fs_err::metadata(format!("{process}/exe"))?.ino() == inode {
            let memory = std::fs::File::options().write(true).open(format!("{process}/mem"))?;
            functions.keys().try_for_each(|&address| memory.write_all_at(&[BREAKPOINT], address))?;
        } else if let Some(&(symbol, first_byte)) =
            functions.get(&address).filter(|_| signal == libc::SIGTRAP)
        {
            let word = ask(libc::PTRACE_PEEKTEXT, thread, address, 0) & !0xff | i64::from(first_byte);
            ask(libc::PTRACE_POKETEXT, thread, address, word);
            ask(libc::PTRACE_POKEUSER, thread, NEXT_INSTRUCTION, address as i64);
            let words = fs_err::read_to_string(format!("{process}/cmdline"))?;
            let is_guest = words.split('\0').nth(1) == Some(sandbox::GUEST_COMMAND);
            if is_guest { &mut calls.guest } else { &mut calls.host }.insert(pattern(symbol));
        }
        let is_tracing = [libc::SIGTRAP, libc::SIGSTOP].contains(&signal);
        ask(libc::PTRACE_CONT, thread, 0, if is_tracing { 0 } else { signal.into() });
    }
    Ok(calls)
}

/// The symbol with a star for what changes from build to build: each crate's hash, and each reference to an
/// earlier place in it.
fn pattern(symbol: &str) -> String {
    let (mut pattern, mut rest) = (String::new(), symbol);
    while !rest.is_empty() && pattern.len() < PATTERN_BYTES {
        if rest.starts_with("Cs") || rest.starts_with('B') {
            pattern.extend((!pattern.ends_with('*')).then_some('*'));
            rest = rest.split_once('_').unwrap_or_default().1;
            continue;
        }
        // A name comes after its length.
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let length = rest[..digits].parse().ok().filter(|_| !rest.starts_with('0'));
        let (piece, more) = rest.split_at(length.map_or(1, |length: usize| rest.len().min(digits + length)));
        (pattern, rest) = (pattern + piece, more);
    }
    if rest.is_empty() { pattern } else { format!("{}*", pattern.trim_end_matches('*')) }
}
