//! Packs the executable's relocations, where the C library can load them. Host and guest read them at every start.

use std::env::var;
use std::process::Command;

const FIRST_GLIBC: (u32, u32) = (2, 36);

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_native =
        var("HOST") == var("TARGET") && var("CARGO_CFG_TARGET_ENV").is_ok_and(|name| name == "gnu");
    if is_native && glibc().is_some_and(|version| version >= FIRST_GLIBC) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc() -> Option<(u32, u32)> {
    let said =
        String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = said.trim().strip_prefix("glibc ")?.split('.').flat_map(str::parse);
    numbers.next().zip(numbers.next())
}
