#!/usr/bin/env bash
# Install this checkout into the environment of $PYTHON, with FFCV where it can be built.
#   tools/install.sh [dev]
# Without root, point FFCV_PREFIX at a conda prefix that holds its libraries: see docs/install.md.
set -euo pipefail
python="${PYTHON:-python3}"
root="$(cd "$(dirname "$0")/.." && pwd)"

# A torch that is already there was probably chosen for this machine's driver, so it is pinned as it is.
pins="$(mktemp)"
trap 'rm -f "$pins"' EXIT
"$python" -m pip list --format=freeze 2>/dev/null | grep -iE '^(torch|torchvision)==' >"$pins" ||
  cp "$root/constraints.txt" "$pins"
install() { "$python" -m pip install --constraint "$pins" "$@"; }

install --editable "$root${1:+[$1]}"

if [ -n "${FFCV_PREFIX:-}" ]; then
  export PATH="$PATH:$FFCV_PREFIX/bin" PKG_CONFIG_PATH="$FFCV_PREFIX/lib/pkgconfig"
  export LDFLAGS="-Wl,-rpath,$FFCV_PREFIX/lib ${LDFLAGS:-}"
  # A wheel that pip built earlier may be linked against other libraries.
  install --no-cache-dir --editable "${root}[ffcv]"
elif { "$root/tools/system_packages.sh" g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 ||
  pkg-config --exists opencv4 libturbojpeg 2>/dev/null; } && install --editable "${root}[ffcv]"; then
  echo "Installed with FFCV."
else
  echo "Going on without FFCV: images will use the memmap loader, which serves the same batches."
  echo "To add FFCV later, install the packages above and run tools/install.sh (see docs/install.md)."
fi
