# All that building and testing steading needs. Its Rust must be as recent as Cargo.toml says.
{ pkgs ? import <nixpkgs> { } }:

pkgs.mkShell {
  packages = with pkgs; [ bubblewrap cargo clippy e2fsprogs git nodejs openssl perl python3 rustc rustfmt shellcheck util-linux ];
}
