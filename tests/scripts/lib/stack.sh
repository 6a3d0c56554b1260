# shellcheck shell=bash
# A target, a relay if wanted, and an NBD export, for the checks that use real block clients.
# shellcheck source=tests/scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# A script may change these between stacks. The tracer is a command to run the target under.
transport=shm
socket=$scratch/nbd.socket
tracer=()

binaries=${ZCSTORE_TEST_BINARIES-}
declare -A pid_of
# The flags with which a client reaches the target.
route=(--command-channel-name "$channel")

# With the examples come the tests' features, so the tests' libraries are not built a second time.
build_as_for_tests() {
  binaries=$(cargo_build --workspace --bins --examples)
  binaries=${binaries%/examples}
}

# start_role ROLE COMMAND...: waits until it is ready. The timeout suits an emulated guest.
start_role() {
  start "$@" --control-timeout 60s
  pid_of[$1]=$!
  await '^(listening on|ready)' "$scratch/$1.log" >/dev/null
}

# start_target PORT FLAG...
start_target() {
  start_role target "${tracer[@]}" "$binaries/target_rdma" --transport "$transport" \
    --listen-address 127.0.0.1 --listen-port "$@"
  port=$(sed -n 's/^listening on .*://p' "$scratch/target.log")
}

start_relay() {
  start_role relay "$binaries/comch_to_rdma" --transport "$transport" \
    --storage-server "127.0.0.1:$port" --command-channel-name "$channel"
  route=(--command-channel-name "$channel")
}

# Until the next start_relay there is no relay, and new clients connect directly.
go_direct() {
  [[ ! -v pid_of[relay] ]] || crash relay
  route=(--target "127.0.0.1:$port" --transport "$transport")
}

start_export() {
  start_role export "$binaries/zcstore" nbd --socket "$socket" "${route[@]}" --io-timeout 60s
}

# start_stack TARGET-FLAG...: serves a volume at $uri.
start_stack() {
  start_target 0 "$@"
  start_relay
  start_export
  # shellcheck disable=SC2034 # The scripts use it.
  uri="nbd+unix:///?socket=$socket"
}

# eventually COMMAND...
eventually() {
  local deadline=$((SECONDS + ${patience:-60}))
  until "$@"; do
    ((SECONDS < deadline)) || die "gave up waiting until: $*"
    sleep 0.02
  done
}

# run_in_ublk_guest FLAG...: as guest/run, on a kernel that has ublk.
run_in_ublk_guest() {
  # shellcheck source=guest/packages.sh
  source "$checkout/guest/packages.sh"
  "$checkout/guest/run" --kernel-package "$(ublk_kernel)" --env "ZCSTORE_TEST_BINARIES=$binaries" "$@"
}

# recipe PAGE: prints the commands of the first block under a manual page's "Mounting at boot".
recipe() {
  # shellcheck disable=SC2016 # The backquotes are Markdown's.
  sed -n '/^## Mounting at boot/,/^```$/ { /^```sh/,/^```$/ { /^```/d; s/sudo //; p } }' "$checkout/docs/$1"
}

# crash ROLE
crash() {
  kill -KILL "${pid_of[$1]}"
  wait "${pid_of[$1]}" 2>/dev/null || true
  unset "pid_of[$1]"
}

# Stops whichever roles are running, clients first. Each must end well.
stop_stack() {
  local role
  servers=()
  for role in export relay target; do
    [[ ! -v pid_of[$role] ]] || servers+=("${pid_of[$role]}")
  done
  stop_servers
  pid_of=()
}

# logged ROLE PATTERN
logged() {
  expect "$2" cat "$scratch/$1.log"
}

# succeeds COMMAND...: shows its output only if it fails.
succeeds() {
  expect '' "$@"
}

# qemu_io IMAGE COMMAND...: fails if any command does, such as a read that finds another pattern.
qemu_io() {
  local command commands=()
  for command in "${@:2}"; do
    commands+=(-c "$command")
  done
  qemu-io --format raw --cache writeback --discard unmap "${commands[@]}" "$1"
}

# allocated FILE: prints the whole MiB that it takes on its disk.
allocated() {
  echo $(($(stat --format '%b * %B' "$1") >> 20))
}
