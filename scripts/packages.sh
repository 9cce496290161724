# shellcheck shell=bash
# What the scripts need from the system, on Debian, Ubuntu, Fedora and Arch.

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
  echo "Installing $*" >&2
  if command -v apt-get > /dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${@/#gcc/build-essential}"
  elif command -v dnf > /dev/null; then
    as_root dnf install -y "${@/#shellcheck/ShellCheck}"
  elif command -v pacman > /dev/null; then
    as_root pacman -S --needed --noconfirm "$@"
  else
    echo "Install $* and try again. On NixOS, run this inside nix-shell." >&2
    return 1
  fi
}

# Takes PROGRAM:PACKAGE pairs, and installs the packages of the programs that are missing.
require() {
  local pair missing=()
  for pair in "$@"; do
    command -v "${pair%%:*}" > /dev/null || missing+=("${pair#*:}")
  done
  [ ${#missing[@]} -eq 0 ] || install_packages "${missing[@]}"
}

require_for_cluster() {
  PATH=$PATH:/usr/sbin require containerd:containerd runc:runc /usr/lib/cni/ptp:containernetworking-plugins ip:iproute2 \
    openssl:openssl curl:curl
}

# Ubuntu lets a program make user namespaces only if an AppArmor profile says so.
allow_user_namespaces() {
  local executable=$1 file=/etc/apparmor.d/$2 profile
  [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2> /dev/null)" = 1 ] || return 0
  profile=$("$executable" doctor --apparmor-profile)
  [ "$profile" != "$(cat "$file" 2> /dev/null)" ] || return 0
  echo "Installing the AppArmor profile $file" >&2
  echo "$profile" | as_root tee "$file" > /dev/null
  as_root apparmor_parser --replace "$file"
}
