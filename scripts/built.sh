# shellcheck shell=bash
# Finds what cargo builds.

PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:/usr/sbin

# Takes the name of a test or a benchmark, and the cargo command that builds it. Prints its executable.
built() {
  local name=$1
  shift
  cargo "$@" --locked --no-run --message-format=json-render-diagnostics |
    sed -n "s/.*\"name\":\"$name\".*\"executable\":\"\([^\"]*\)\".*/\1/p"
}

# Sets $STEADING_TEST_EXECUTABLE to the release executable, unless it names another.
need_release() {
  [ -z "${STEADING_TEST_EXECUTABLE:-}" ] || return 0
  cargo build --locked --release --package steading
  STEADING_TEST_EXECUTABLE=$(realpath "${CARGO_TARGET_DIR:-target}/release/steading")
  export STEADING_TEST_EXECUTABLE
}
