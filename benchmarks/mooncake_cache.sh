#!/bin/sh
# `pdxfer bench cache` on a Mooncake Store of its own: a master, and a second process that lends
# the memory, so that pages cross TCP. Mooncake listens on every interface, so all of it runs in a
# network namespace that has only loopback.
set -eu
if [ -z "${PDXFER_IN_NAMESPACE:-}" ]; then
  PDXFER_IN_NAMESPACE=1 exec unshare --map-root-user --net sh "$0" "$@"
fi
ip link set lo up

programs=$(python -c 'import mooncake; print(mooncake.__path__[0])')
listening() {
  for _ in $(seq 600); do
    [ -n "$(ss -Hltn "sport = $1")" ] && return
    sleep 0.1
  done
  echo "Mooncake did not start on port $1." >&2
  exit 1
}
started=
trap 'kill -9 $started' EXIT
trap 'exit 130' INT TERM

"$programs/mooncake_master" 2>/dev/null &
started="$started $!"
listening 50051
"$programs/mooncake_client" --host=127.0.0.1 --metadata_server=P2PHANDSHAKE \
  --global_segment_size="${SEGMENT:-5GB}" 2>/dev/null &
started="$started $!"
listening 50052

MC_LOG_LEVEL=ERROR pdxfer bench cache --storage 'mooncake://127.0.0.1?segment=0' "$@"
