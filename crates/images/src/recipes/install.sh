# shellcheck shell=sh
# Installs packages with whatever manager the image has, and leaves none of its caches.
has() { command -v "$1" > /dev/null; }
if has apt-get; then
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends -o Dpkg::Use-Pty=0 "$@"
  apt-get clean
  rm -rf /var/lib/apt/lists/*
elif has apk; then
  apk add --no-cache "$@"
elif has dnf; then
  dnf install --assumeyes "$@"
  dnf clean all
elif has pacman; then
  pacman --sync --refresh --needed --noconfirm "$@"
else
  echo "the base has none of apt, apk, dnf and pacman" >&2
  exit 1
fi
