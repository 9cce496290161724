# shellcheck shell=sh
# Takes npm or pip, a package, and a folder. There, `run` then leads to the package's own program.
tool=$1 package=$2
cd "$3" || exit
if [ "$tool" = npm ]; then
  npm install --prefix . --no-fund --loglevel=error -- "$package"
  own=$(npm ls --prefix . --parseable --depth=0 | tail -n 1)
  name=${own##*/}
  programs=$(for link in node_modules/.bin/*; do
    case $(readlink -f "$link") in "$own"/*) echo "$link" ;; esac
  done)
else
  # Not through a version manager's wrapper, which would then write to its own folder.
  python=$(python3 -c 'import sys; print(sys.executable)')
  export PIP_ROOT_USER_ACTION=ignore
  # Alone first, to tell its programs from its dependencies'.
  "$python" -m pip install --quiet --no-deps --no-compile --target /tmp/alone -- "$package"
  "$python" -m pip install --quiet --target . -- "$package"
  name=${package%%[!A-Za-z0-9._-]*}
  programs=$(find /tmp/alone -type f -path "/tmp/alone/bin/*" -printf "%P\n")
fi
program=$(echo "$programs" | grep -e "/$name\$" || echo "$programs" | head -n 1)
[ -z "$program" ] || ln -s "$program" run
