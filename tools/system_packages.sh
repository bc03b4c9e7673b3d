#!/usr/bin/env bash
# Install Debian or Ubuntu packages if we may. Otherwise print the command that would, and fail.
set -euo pipefail

missing=()
for package in "$@"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
[ ${#missing[@]} -eq 0 ] && exit 0

if [ "$(id -u)" -eq 0 ] && command -v apt-get >/dev/null; then
  echo "Installing these system packages: ${missing[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
else
  echo "Some system packages are missing. On Debian or Ubuntu, this installs them:"
  echo "    sudo apt-get install -y --no-install-recommends ${missing[*]}"
  exit 1
fi
