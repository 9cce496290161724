# shellcheck shell=bash
# A kernel and images for the tests and the benchmark of virtual machines. They need Debian or Ubuntu.
# Steading prepares them as it would for a user, but from a mirror on loopback. Root does it all as an
# ordinary user.

# shellcheck source=scripts/packages.sh
. scripts/packages.sh
# shellcheck source=scripts/built.sh
. scripts/built.sh

as_tester=()
assets=$PWD/target/vm
if [ "$(id -u)" = 0 ]; then
  # That user may not be able to reach the checkout.
  assets=/var/cache/steading-vm-tests
  # It has an account, which sshd needs, only where the tests can see it.
  # shellcheck disable=SC2016
  as_tester=(unshare --mount sh -ec 'mount --bind "$0" /etc/passwd; exec "$@"' "$assets/passwd"
    setpriv --reuid=61234 --regid=61234 --groups "$(stat -c %g /dev/kvm 2> /dev/null || echo 61234)")
fi
as_tester+=(env -i "PATH=$assets/bin:/usr/local/bin:/usr/bin:/bin" "HOME=$assets/user" "STEADING_HOME=$assets/home"
  "APT_CONFIG=$assets/apt.conf" "STEADING_TEST_EXECUTABLE=$assets/bin/steading" "STEADING_VM_ASSETS=$assets/home")

# Takes the path of Firecracker, if there is one.
prepare_assets() {
  require qemu-system-x86_64:qemu-system-x86 busybox:busybox-static mke2fs:e2fsprogs \
    apt-ftparchive:apt-utils python3:python3 docker-registry:docker-registry skopeo:skopeo npm:npm
  mkdir -p "$assets"/{bin,home,user}
  [ "$(id -u)" != 0 ] || chown 61234 "$assets"/{home,user}
  echo "steading-tester:x:61234:61234::$assets/user:/bin/sh" | cat /etc/passwd - > "$assets/passwd"
  need_release
  install -C "$STEADING_TEST_EXECUTABLE" "$assets/bin/steading"
  [ $# -eq 0 ] || install -C "$1" "$assets/bin/firecracker"
  allow_user_namespaces "$assets/bin/steading" steading-vm-tests

  # The developer image, with what the tests of real clients need as well.
  local packages cargo=cargo-web port server
  apt-cache show cargo-web > /dev/null 2>&1 || cargo=cargo
  mapfile -t packages < <(sed -n '/^packages/,/]/p' crates/images/src/recipes/dev.toml | grep -o '"[^"]*"' | tr -d '"')
  [ -e "$assets/mirror/dists/local/Release" ] || scripts/mirror "$assets/mirror" "${packages[@]}" "$cargo" docker.io
  exec {server}< <(exec timeout 1800 python3 -u -m http.server --bind 127.0.0.1 --directory "$assets/mirror" 0 2> /dev/null)
  # shellcheck disable=SC2064
  trap "kill $! 2> /dev/null || :" EXIT
  read -r _ _ _ _ _ port _ <&"$server"
  echo "deb [trusted=yes] http://127.0.0.1:$port/ local main" > "$assets/sources.list"
  echo "Dir::Etc::SourceList \"$assets/sources.list\"; Dir::Etc::SourceParts \"/dev/null\";" > "$assets/apt.conf"
  printf '[sandbox]\nimage = "base"\n' > "$assets/home/config.toml"
  install -m 644 crates/images/src/recipes/dev.toml "$assets/"
  cd "$assets/user" || return
  "${as_tester[@]}" steading doctor --fix --sandbox qemu
  "${as_tester[@]}" steading image build clients "$assets/dev.toml" --package "$cargo,docker.io" > "$assets/build.log" 2>&1 ||
    { tail -n 40 "$assets/build.log"; return 1; }
  mkdir -p "$assets/empty"
  (cd "$assets/empty" && "${as_tester[@]}" steading exec --sandbox qemu --image clients true < /dev/null)
  cd "$OLDPWD" || return
}

# Copies the executable that this cargo command builds to where the tester can run it.
install_built() {
  install "$(built "$@")" "$assets/bin/$1"
}

# Runs a command as the tester, where Firecracker can boot a guest: here, or else on an emulated host.
with_kvm() {
  if "${as_tester[@]}" steading doctor --sandbox firecracker > /dev/null 2>&1; then
    "${as_tester[@]}" "$@"
    return
  fi
  echo "Firecracker cannot boot a guest here, so this runs on an emulated host. Times there are many times longer."
  require cpio:cpio depmod:kmod
  KVM_HOST_TIMEOUT=${KVM_HOST_TIMEOUT:-7200} scripts/kvm-host "${as_tester[@]}" TMPDIR=/var/tmp STEADING_TEST_SLOWNESS=10 "$@"
}
