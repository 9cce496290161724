# shellcheck shell=sh
# Downloads packages into the current folder, as any user, and writes a tar stream.
#   kernel NAMES    the first of these kernels that exists, unpacked
#   seed PACKAGE…   a root with the essential packages unpacked, and all packages' files in /seed
exec 3>&1 1>&2
umask 022
job=$1
shift
rm -rf root
mkdir -p root lists/partial archives/partial
: > status
# A third party's build of a package must not replace the distribution's.
printf 'Package: *\nPin: release o=%s\nPin-Priority: 990\n\n' Debian Ubuntu > preferences
cat > settings << END
Dir::State "$PWD"; Dir::State::lists "$PWD/lists"; Dir::State::status "$PWD/status";
Dir::Cache "$PWD"; Dir::Cache::archives "$PWD/archives"; Dir::Log "$PWD";
Dir::Etc::preferences "$PWD/preferences"; Dir::Etc::preferencesparts "/dev/null";
Debug::NoLocking "true"; APT::Sandbox::User "root"; APT::Install-Recommends "false"; Acquire::Languages "none";
#clear APT::Update;
#clear DPkg;
END
# Without a terminal there is no bar, and a line for each package would be noise.
[ -t 2 ] || echo 'quiet "2";' >> settings
apt() {
  tool=$1
  shift
  "apt-$tool" -c settings "$@"
}
# One broken source is no reason to stop: what is missing shows below.
apt get update || :
apt get autoclean

if [ "$job" = kernel ]; then
  for name in $1; do
    apt cache show "$name" > /dev/null 2>&1 && break
  done
  # Only the kernel and its modules, not the boot loader's helpers that they depend on.
  for _ in 1 2; do
    # shellcheck disable=SC2086
    name="$name $(apt cache depends $name | sed -n 's/^ *Depends: \(linux-\(image\|modules\|binary\)-[^ ]*\)$/\1/p')"
  done
  # shellcheck disable=SC2086
  (cd archives && apt-get -c ../settings download $name)
  for package in archives/*.deb; do dpkg-deb -x "$package" root; done
else
  apt get install --download-only --yes '?essential' apt mawk
  # A resumed run has the other packages in the same folder, so the first ones are asked for by name.
  mkdir -p empty/partial root/seed/first root/seed/rest root/usr/bin root/usr/sbin root/usr/lib root/usr/lib64
  ln -s usr/bin usr/sbin usr/lib usr/lib64 root/
  apt get install --print-uris -qq -o "Dir::Cache::archives=$PWD/empty" '?essential' apt mawk > first
  while read -r _ file _; do
    dpkg-deb --fsys-tarfile "archives/$file" | tar -x -C root --keep-directory-symlink --no-same-owner
    ln "archives/$file" root/seed/first/
  done < first
  apt get install --download-only --yes '?essential' apt mawk "$@"
  for package in archives/*.deb; do
    [ -e "root/seed/first/${package#*/}" ] || ln "$package" root/seed/rest/
  done
  # The image gets the user's mirror of the distribution, without any login.
  # shellcheck disable=SC2016
  apt get indextargets --format '$(ORIGIN)|$(REPO_URI)|$(RELEASE)|$(COMPONENT)' 'Identifier: Packages' | sort -u |
    while IFS='|' read -r origin place release component; do
      case $place in mirror+file:*) list=${place#*:} && place=$(grep -m1 '^http' "${list%/}" | cut -f1) ;; esac
      case "$origin $place" in 'Debian http'* | 'Ubuntu http'*) echo "deb $place $release $component" ;; esac
    done | sed 's#://[^/ ]*@#://#' > root/etc/apt/sources.list
fi
tar -c -C root --owner=0 --group=0 . >&3
