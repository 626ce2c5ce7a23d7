#!/usr/bin/env bash
# Install what is needed, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# The browser test needs Chromium. It is installed only as root on Debian, as in a CI container.
install_chromium() {
  ! command -v chromium chromium-browser >/dev/null && [ "$EUID" = 0 ] && command -v apt-get >/dev/null || return 0
  echo "Installing Chromium" >&2
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=120 --no-install-recommends chromium >/dev/null
}
install_chromium &
chromium_pid=$!

recipes/install.sh test
PATH="$PWD/.venv/bin:$PATH"
# Without cached bytecode, each process that the tests start would compile torch and textsum again.
unset PYTHONDONTWRITEBYTECODE
ruff check .
ruff format --check --quiet .

# mypy uses one core, so it runs beside the oracle's installation and the first tests.
mypy_log=$(mktemp)
trap 'rm -f "$mypy_log"' EXIT
mypy >"$mypy_log" 2>&1 &
mypy_pid=$!

recipes/install.sh oracle
wait "$chromium_pid" || echo "Could not install Chromium, which the browser test needs." >&2
exit_code=0
# One thread a worker, and none that spins while it waits: they would fight for the cores.
OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE \
  pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@" || exit_code=$?
wait "$mypy_pid" || exit_code=$?
cat "$mypy_log"
exit "$exit_code"
