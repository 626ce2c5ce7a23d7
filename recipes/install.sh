#!/usr/bin/env bash
# Install textsum in .venv, at the versions in constraints.txt: install.sh [test]
# `install.sh oracle` then installs transformers, which the tests compare with, in .venv-oracle.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
target=${1:-base}

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

is_supported "$python" || {
  echo "textsum needs Python 3.15 or later, which $python is not. Set PYTHON=python3.15 and run again." >&2
  exit 1
}
environment=$root/.venv
[ "$target" != oracle ] || environment=$root/.venv-oracle
# An environment that an older Python created is rebuilt.
is_supported "$environment/bin/python" && [ -x "$environment/bin/pip" ] ||
  "$python" -m venv --clear "$environment"

# The checksum file skips pip's slow start-up when its inputs are unchanged.
checksum_path=$environment/installed-$target
checksum=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
[ "$(cat "$checksum_path" 2>/dev/null)" != "$checksum" ] || exit 0

echo "Installing into $environment" >&2
if [ "$target" = oracle ]; then
  # transformers needs tokenizers 0.x. All other packages, such as torch, come from .venv.
  get_site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
  get_site_packages "$root/.venv" >"$(get_site_packages "$environment")/textsum-venv.pth"
  "$environment/bin/pip" install --quiet --no-warn-conflicts --group "$root/pyproject.toml:oracle" >&2
else
  arguments=(--quiet -c "$root/constraints.txt" -e "$root${1:+[$1]}")
  # uv downloads and unpacks in parallel, but it does not read pip's configuration, such as a mirror.
  install_with_uv() {
    "$environment/bin/pip" install --quiet -c "$root/constraints.txt" uv &&
      "$environment/bin/uv" pip install --python "$environment/bin/python" "${arguments[@]}"
  }
  { [ "$target" = test ] && install_with_uv || "$environment/bin/pip" install "${arguments[@]}"; } >&2
fi
echo "$checksum" >"$checksum_path"
