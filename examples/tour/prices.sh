# shellcheck shell=sh

# Prints a price in cents after a discount in percent.
discounted() {
  echo $(($1 * ((100 - $2) / 100)))
}
