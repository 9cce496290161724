# shellcheck shell=sh
# Runs inside a seed, and installs its packages. It needs no network.
export DEBIAN_FRONTEND=noninteractive
# No service may start, and base-files needs an awk before mawk is set up.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
ln -s mawk /usr/bin/awk
echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/steading
: > /var/lib/dpkg/status
for package in base-passwd base-files dpkg libc6; do
  dpkg --install --force-depends /seed/first/"$package"_*.deb 2> /tmp/errors || { cat /tmp/errors; exit 1; }
done
rm /usr/bin/awk
dpkg --install --force-depends --force-confold --skip-same-version /seed/first/*.deb 2> /tmp/errors || { cat /tmp/errors; exit 1; }
set -- /seed/rest/*.deb
[ ! -e "$1" ] || apt-get install --yes --no-install-recommends -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold "$@"
rm -rf /seed /var/cache/apt/*.bin
# Each program then opens one file for its locale, and not a dozen.
localedef --add-to-archive /usr/lib/locale/C.*
