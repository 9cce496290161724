#!/bin/sh
# shellcheck source=examples/tour/prices.sh
. ./prices.sh

check() {
  actual=$(discounted "$1" "$2")
  [ "$actual" = "$3" ] || { echo "FAIL: $2% off $1 gave $actual, not $3"; exit 1; }
}

check 2000 0 2000
check 2000 25 1500
echo "2 checks passed"
