//! The user's tools and caches inside a sandbox.

use crate::rig::{Ran, Rig, skip, write};

#[test]
fn tools_in_the_home_work_and_their_credentials_are_absent() {
    let mut rig = Rig::new();
    let tools = [
        (".cargo/bin/cargo-like", ".rustup/toolchains/stable/message"),
        (".pyenv/shims/pyenv-like", ".pyenv/versions/3.13/message"),
        (".nvm/versions/node/v22/bin/nvm-like", ".nvm/alias/default"),
        (".local/share/mise/shims/mise-like", ".local/share/mise/installs/go/message"),
        ("tools/thing/bin/own", "tools/thing/share/message"),
        ("scripts/node_modules/.bin/packaged", "scripts/node_modules/dependency/message"),
        (".vendor/bin/hidden", ".vendor/lib/message"),
        ("bin/loose", "bin/message"),
    ];
    for (program, data) in tools {
        write(&rig.home.join(program), &format!("#!/bin/sh\ncat ~/{data}\n"));
        write(&rig.home.join(data), "ok\n");
        rig.prepend_path(rig.home.join(program).parent().unwrap());
    }
    write(&rig.home.join(".local/share/tools/linked/bin/linked"), "#!/bin/sh\necho ok\n");
    rig.sh("mkdir ~/.local/bin; ln -s ../share/tools/linked/bin/linked ~/.local/bin/");
    rig.prepend_path(&rig.home.join(".local/bin"));
    rig.prepend_path(&rig.home.clone());

    let private = ".cargo/credentials.toml .nvm/.netrc .nvm/versions/node/v22/etc/.netrc tools/thing/.env tools/other scripts/notes .vendor/login.yml .local/share/keyrings/login diary";
    private.split(' ').for_each(|path| write(&rig.home.join(path), "hunter2"));
    write(&rig.home.join(".cargo/config.toml"), "[build]\njobs = 3\n[registry]\ntoken = 'hunter2'\n");
    write(&rig.home.join(".npmrc"), "//npm.example.test/:_authToken=hunter2\n");

    let script = format!(
        "cargo-like; pyenv-like; nvm-like; mise-like; own; packaged; hidden; loose; linked
         cd; grep -r hunter2 . || :; for path in {private}; do [ ! -e $path ] || echo $path; done
         [ ! -w .cargo/bin -a ! -w tools/thing/share ]; grep jobs .cargo/config.toml"
    );
    rig.inside(&script).printed(&format!("{}jobs = 3\n", "ok\n".repeat(9)));
}

#[test]
fn caches_are_warm_and_no_write_reaches_them() {
    let rig = Rig::new();
    let caches = ".cargo/registry .npm/_cacache .cache/pip .cache/uv";
    rig.sh(&format!("cd; for cache in {caches} .cache/browser; do mkdir -p $cache; echo warm > $cache/a; touch $cache/b; done"));
    let before = rig.sh("cd; find . -type f | sort | xargs cksum");
    let script = format!(
        "cd; [ ! -e .cache/browser ]; for cache in {caches}; do cat $cache/a; echo x > $cache/a; rm $cache/b; mkdir $cache/c; done"
    );
    rig.inside(&script).printed(&"warm\n".repeat(4));
    assert_eq!(rig.sh("cd; find . -type f | sort | xargs cksum"), before);
}

/// The rig with the real user's home and PATH, unless `program` does not work there. An image has its own.
pub fn with_real(mut rig: Rig, program: &str) -> Option<Rig> {
    if rig.flags.iter().any(|flag| flag == "--image") {
        return Some(rig);
    }
    for name in ["HOME", "PATH", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "PYENV_ROOT"] {
        std::env::var_os(name).inspect(|value| rig.set(name, value));
    }
    let works = Ran::of(rig.program("sh").args(["-c", &format!("{program} --version")])).code == 0;
    if !works {
        skip(&format!("{program} is not installed for this user"));
    }
    works.then_some(rig)
}

#[test]
fn a_rust_project_builds_offline_and_warm() {
    let Some(rig) = with_real(Rig::plain(), "cargo") else { return };
    // This crate is one of our own dependencies, so it is in the cache.
    write(
        &rig.project.join("Cargo.toml"),
        "[package]\nname = 'demo'\nedition = '2021'\n[dependencies]\nstrsim = '0.11'\n",
    );
    write(
        &rig.project.join("src/main.rs"),
        r#"fn main() { println!("{}", strsim::levenshtein("ab", "b")) }"#,
    );
    rig.sh("cargo build --offline");
    let ran = rig.inside("cargo run 2>&1; sed -i s/ab/aab/ src/main.rs; cargo run 2>&1");
    let compiled: Vec<_> = ran.stdout.lines().filter(|line| line.contains("Compiling")).collect();
    assert!(
        matches!(compiled[..], [only] if only.contains("demo")) && ran.stdout.ends_with("\n2\n"),
        "{}",
        ran.stdout
    );
    assert_eq!(rig.sh("target/debug/demo"), "1\n");
}

#[test]
fn a_node_project_runs_with_its_dependencies() {
    let Some(rig) = with_real(Rig::plain(), "npm") else { return };
    write(&rig.outside("answer/package.json"), r#"{ "name": "answer", "version": "1.0.0" }"#);
    write(&rig.outside("answer/index.js"), "module.exports = 42");
    write(&rig.project.join("package.json"), r#"{ "scripts": { "test": "node -p \"require('answer')\"" } }"#);
    rig.sh("npm pack --silent ../answer; npm install --offline --no-audit --silent ./answer-1.0.0.tgz");
    rig.inside("npm test --silent; npm ci --no-audit --silent; npm test --silent").printed("42\n42\n");
}

#[test]
fn a_python_project_runs_in_its_virtual_environment() {
    let Some(rig) = with_real(Rig::plain(), "python3") else { return };
    rig.sh("python3 -m venv --without-pip .venv; echo 'value = 42' > $(echo .venv/lib/*/site-packages)/answer.py");
    rig.inside(". .venv/bin/activate; python -c 'import answer, multiprocessing; multiprocessing.Lock(); print(answer.value)'").printed("42\n");
}

#[test]
fn of_the_nix_store_only_the_closure_goes_in() {
    let Some(mut rig) = with_real(Rig::plain(), "nix-store") else { return };
    // The test makes a store of its own, in a root of its own.
    let packages = r#"let make = name: script: derivation { inherit name; system = builtins.currentSystem; builder = "/bin/sh"; args = ["-c" "PATH=/usr/bin:/bin; ${script}"]; };
        needed = make "needed" "echo from the closure > $out";
        tool = make "tool" "mkdir -p $out/bin; printf '#!/bin/sh\ncat ${needed}' > $out/bin/tool; chmod +x $out/bin/tool";
        profile = make "profile" "mkdir $out; ln -s ${tool}/bin $out/bin";
        in [ profile (make "other-project" "echo hunter2 > $out") ]"#;
    write(&rig.outside("packages.nix"), packages);
    let script = "mkdir ../root; mount -t tmpfs none ../root; cd ../root; mkdir nix old
        for part in /*; do if [ $part = /nix ]; then :; elif [ -L $part ]; then cp -P $part .; elif [ -d $part ]; then mkdir .$part; mount --rbind $part .$part; fi; done
        PATH=$PATH:/usr/sbin pivot_root . old; cd $OLDPWD
        nix-build ../packages.nix -o ~/profile > /dev/null
        PATH=~/profile/bin:$PATH $STEADING exec sh -c 'tool; ls /nix/store | cut -d- -f2- | sort; touch /nix/store/*-needed 2> /dev/null || echo read-only'";
    write(&rig.outside("script"), script);
    rig.set("HOME", rig.home.clone());
    rig.set("PATH", "/usr/bin:/bin");
    rig.set("NIX_CONFIG", "sandbox = false\nsubstitute = false\nbuild-users-group =\n");
    assert_eq!(
        rig.sh("unshare -rm bash -e ../script"),
        "from the closure\nneeded\nprofile\ntool\nread-only\n"
    );
}
