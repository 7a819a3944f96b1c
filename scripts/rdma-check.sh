#!/usr/bin/env bash
# rdma-check.sh PYTHON [PYTEST ARG...]
#
# Runs the failure tests over verbs: on this host's card if it has one, and else on Soft-RoCE.
set -euo pipefail
python=$1
shift

if ! "$python" -c 'from pdxfer.transport.data import loader; exit(not loader.load().has_verbs)'; then
  export PDXFER_UCX=${XDG_CACHE_HOME:-$HOME/.cache}/pdxfer/ucx-verbs
  if [ ! -e "$PDXFER_UCX/lib/ucx/libuct_ib.so.0" ]; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
      echo "This needs a UCX with verbs. Set PDXFER_UCX to the prefix of one, or install" \
        "micromamba, which can fetch conda-forge's." >&2
      exit 1
    fi
    "$conda" create --quiet --yes --prefix "$PDXFER_UCX" --override-channels -c conda-forge 'ucx>=1.22'
  fi
fi

tests=(env "PDXFER_UCX=${PDXFER_UCX:-}" PDXFER_TEST_RDMA=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  "$python" -m pytest -v --color=no --tb=short --disable-warnings -p no:cacheprovider
  tests/safety/test_{cards,deaths,pauses,aborts}.py "$@")
if grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state; then
  exec "${tests[@]}"
fi
echo "No RDMA port is active, so this runs on Soft-RoCE in QEMU. It takes some minutes."
exec bash "$(dirname "$0")/softroce.sh" "${tests[@]}"
