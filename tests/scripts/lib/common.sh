# shellcheck shell=bash
# A scratch folder, assertions and servers for the checks. Nothing outlives the script.
# shellcheck source=packaging/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../../packaging/common.sh"

# A volume's file must be on a disk, and /tmp may be in memory.
scratch=$(mktemp -d -p "${TMPDIR:-/var/tmp}")
servers=()
channel=check-${scratch##*.}
# Otherwise exports and targets would leave their state in this machine's own folders.
export STATE_DIRECTORY=$scratch/state

clean_up() {
  local pid
  for pid in $(jobs -p); do
    kill "$pid" 2>/dev/null || true
  done
  wait
  rm -rf "$scratch"
}
trap clean_up EXIT
trap 'exit 1' INT TERM

passed() {
  echo "ok: $*"
}

# expect PATTERN COMMAND...: the command succeeds, and prints a line that matches.
expect() {
  local printed
  printed=$("${@:2}" 2>&1) || die "'${*:2}' failed:"$'\n'"$printed"
  grep -Eq -- "$1" <<<"$printed" || die "'${*:2}' did not print '$1':"$'\n'"$printed"
}

# expect_failure PATTERN COMMAND...: the command fails, and prints a line that matches.
expect_failure() {
  local printed
  ! printed=$("${@:2}" 2>&1) || die "'${*:2}' should have failed:"$'\n'"$printed"
  grep -Eq -- "$1" <<<"$printed" || die "'${*:2}' did not print '$1':"$'\n'"$printed"
}

# await PATTERN FILE: prints the first line that matches, once it is there.
await() {
  local deadline=$((SECONDS + 60))
  until grep -Esm 1 -- "$1" "$2"; do
    ((SECONDS < deadline)) || die "gave up waiting for '$1' in:"$'\n'"$(cat "$2")"
    sleep 0.05
  done
}

# start NAME COMMAND...: runs a server, with its output in $scratch/NAME.log.
start() {
  : >"$scratch/$1.log"
  "${@:2}" &>"$scratch/$1.log" &
  servers=("$!" "${servers[@]}")
}

# Stops the servers, the latest first. Each must end well.
stop_servers() {
  local pid
  for pid in "${servers[@]}"; do
    kill "$pid"
    wait "$pid" || die "a server ended with status $?:"$'\n'"$(tail "$scratch"/*.log)"
  done
  servers=()
}

# Prints the exports' state files, which lie beside a socket unless a boot would empty its folder.
state_files() {
  find "$scratch" -maxdepth 4 -name '*.state'
}

# validated_run INITIATOR TRANSPORT: writes through the relay on $channel, and reads it all back.
validated_run() {
  expect '"blocks_checked": [1-9]' timeout 120 "$1" --command-channel-name "$channel" \
    --transport "$2" --operation write --pattern random --validate-writes \
    --run-limit-operation-count 20000 --io-timeout 30s --output-format json
}
