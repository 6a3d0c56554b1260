# shellcheck shell=bash
# A Linux guest under QEMU on `zcstore vhost`. The guest runs the script that sources this too, and
# calls the functions that the host names through a serial port.
script=$(realpath "$0")
# shellcheck source=tests/scripts/lib/stack.sh
source "${script%/*}/lib/stack.sh"

(($# == 0)) || die 'this takes no arguments'
PATH=$PATH:/usr/sbin:/sbin
cd "$scratch" || exit

# In MiB: ext4 has the start of the disk. Each round of fio has a new area after that, so that a
# lost write leaves zeros.
readonly FILE_SYSTEM=128 AREA=4 CAPACITY=256
readonly DEPTH=16 SERIAL=zcstore-test-0123456

# The guest's functions.

# reads_as FILE VALUE
reads_as() { [[ $(<"$1") == "$2" ]]; }

check_geometry() {
  expect '^512$' cat /sys/block/vda/queue/logical_block_size
  expect '^4096$' cat /sys/block/vda/queue/physical_block_size
  expect "^$SERIAL$" cat /sys/block/vda/serial
  expect '^1$' ls /sys/block/vda/mq
  await_size $CAPACITY
}

# await_size MIB
await_size() { eventually reads_as /sys/block/vda/size $(($1 << 11)); }

# run_fio ARGUMENT...
run_fio() {
  succeeds fio --filename=/dev/vda --allow_mounted_write=1 --invalidate=0 --direct=1 --thread \
    --ioengine=libaio --iodepth=$DEPTH --bs=16k --verify=crc32c --verify_fatal=1 \
    --verify_state_save=0 --clocksource=clock_gettime --size=${AREA}M "$@"
}

# area ROUND
area() { echo "--offset=$((FILE_SYSTEM + $1 * AREA))M"; }

make_tree() {
  mkdir tree
  cp -r "$checkout/tests/flag-files" tree
  seq 200000 >tree/large
  ln -s large tree/link
}

format_disk() {
  mkfs.ext4 -q -b 4096 -E lazy_itable_init=0 /dev/vda ${FILE_SYSTEM}M
  mount /dev/vda mounted
  run_fio --name=write --rw=randwrite "$(area 0)"
}

# Each fio job keeps DEPTH requests in flight, so any more are ext4's.
is_loaded() {
  local reads writes
  read -r reads writes </sys/block/vda/inflight
  ((reads >= DEPTH && writes >= DEPTH && reads + writes > 2 * DEPTH))
}

# start_load ROUND: reads on one queue, writes on the other, and copies a tree in ext4.
start_load() {
  run_fio --name=write --rw=randwrite --cpus_allowed=0 "$(area "$1")" \
    --name=read --rw=randread --cpus_allowed=1 "$(area $(($1 - 1)))" &
  loads=($!)
  { cp -a tree "mounted/copy-$1" && sync --file-system mounted; } &
  loads+=($!)
  eventually is_loaded
}

finish_load() {
  local pid
  for pid in "${loads[@]}"; do
    eventually test ! -e "/proc/$pid"
    wait "$pid"
  done
}

# The kernel then takes programs' buffers from the new memory first.
accept_new_memory() { echo online_movable >/sys/devices/system/memory/auto_online_blocks; }
uses_new_memory() { grep -Eq 'Movable.* [1-9]' /proc/buddyinfo; }

# write_sectors COUNT: one at a time, at the end of the disk.
write_sectors() {
  local first=$(((CAPACITY - 1) << 11))
  dd if=tree/large of=/dev/vda bs=512 count="$1" seek=$first oflag=direct status=none
  dd if=/dev/vda bs=4k skip=$((first / 8)) count=$(($1 / 8)) iflag=direct status=none |
    cmp --bytes $(($1 * 512)) - tree/large
}

# fill FILE OFFSET: with 16 MiB.
fill() {
  yes | dd of="$1" bs=1M count=16 seek="$2" iflag=fullblock oflag=direct conv=fsync status=none ||
    ((PIPESTATUS[1] == 0))
}

trim_ballast() {
  rm mounted/ballast
  sync --file-system mounted
  fstrim mounted
}

# zero_out OFFSET: 1 MiB.
zero_out() {
  blkdiscard --force --zeroout --offset "$1M" --length 1M /dev/vda 2>/dev/null
  dd if=/dev/vda bs=1M skip="$1" count=1 iflag=direct status=none | cmp --bytes 1M - /dev/zero
}

# use_block OFFSET
use_block() {
  dd if=tree/large of=/dev/vda bs=1M count=1 seek="$1" oflag=direct status=none
  dd if=/dev/vda bs=1M skip="$1" count=1 iflag=direct status=none | cmp --bytes 1M - tree/large
}

# grow_file_system MIB: to the whole disk, with a file being written, and fills the old end.
grow_file_system() {
  fill mounted/during 0 &
  await_size "$1"
  succeeds resize2fs /dev/vda
  wait $!
  (($(stat --file-system --format '%b * %S' mounted) >> 20 > $1 * 7 / 8)) || die 'ext4 has not grown'
  fallocate --length ${CAPACITY}M mounted/ballast
  cp -a tree mounted/beyond
}

check_grown_data() {
  succeeds e2fsck -fn /dev/vda
  mount /dev/vda mounted
  diff --recursive --no-dereference tree mounted/beyond
  unmount_disk
}

unmount_disk() {
  umount mounted
  ! dmesg | grep -E 'error, dev vda|I/O error|EXT4-fs (error|warning)' || die 'the kernel saw errors'
}

# check_data ROUNDS
check_data() {
  local copy
  succeeds e2fsck -fn /dev/vda
  mount /dev/vda mounted
  for ((copy = 1; copy <= $1; copy++)); do
    diff --recursive --no-dereference tree "mounted/copy-$copy"
  done
  unmount_disk
  run_fio --name=read --rw=read "$(area 0)" --size=$((($1 + 1) * AREA))M
}

if [[ -d /dev/.guest ]]; then
  # The guest is thrown away, mounts and all. A process that waits for a dead disk may never end.
  trap - EXIT
  # QEMU translates a library anew for each address. After a reset, so many stale translations would
  # make clearing one page take minutes.
  echo 0 >/proc/sys/kernel/randomize_va_space
  name=$(grep -lx commands /sys/class/virtio-ports/*/name)
  exec {host}<>"/dev/$(basename "${name%/name}")"
  mkdir mounted
  make_tree
  while echo ready >&"$host" && read -ra words -u "$host" && [[ ${words[0]} != leave ]]; do
    "${words[@]}"
  done
  exit
fi

# The host's functions.

await_guest() {
  local deadline=$((SECONDS + 120))
  until read -r -t 1 -u "$from_guest"; do
    kill -0 "${pid_of[guest]}" 2>/dev/null || die 'the guest has failed'
    ((SECONDS < deadline)) || die 'the guest does not answer'
  done
}

# in_guest COMMAND...: a command that fails ends the guest.
in_guest() {
  echo "$*" >&"$to_guest"
  await_guest
}

# qmp_send COMMAND [ARGUMENTS]
qmp_send() { echo "{\"execute\": \"$1\", \"arguments\": {${2-}}}" >&"$to_qemu"; }

# qmp_await PATTERN: skips QEMU's messages until one matches.
qmp_await() {
  local message
  while read -r -t 60 -u "$from_qemu" message; do
    [[ ! $message =~ $1 ]] || return 0
    [[ $message != '{"error"'* && $message != '{"return"'* ]] || die "QEMU said: $message"
  done
  die "gave up waiting for '$1' from QEMU"
}

qmp() {
  qmp_send "$@"
  qmp_await '^\{"return"'
}

boot() {
  local argument arguments=()
  for argument in -m slots=1,maxmem=2G \
    -chardev "pipe,id=qmp,path=$scratch/qmp" -mon chardev=qmp,mode=control \
    -chardev "pipe,id=commands,path=$scratch/commands" \
    -device virtserialport,chardev=commands,name=commands; do
    arguments+=(--qemu "$argument")
  done
  start guest "$checkout/guest/run" --vhost-user-blk "$socket" --memory 512 --module ext4 \
    "${arguments[@]}" "$script"
  pid_of[guest]=$!
  await_guest
  qmp qmp_capabilities
}

shut_down() {
  echo leave >&"$to_guest"
  wait "${pid_of[guest]}" || die 'the guest has failed'
}

start_export() {
  start_role export "$binaries/zcstore" vhost --socket "$socket" --serial $SERIAL \
    "${route[@]}" --io-timeout "${io_timeout-60s}" --metrics-port 0
}

# counter NAME
counter() {
  curl --silent --show-error --noproxy '*' "$(grep -o 'http://127[^ ]*' export.log)" |
    sed -n "s/^zcstore_export_$1_total //p" | grep .
}

# The target is frozen, so that the requests are certain to be in flight when something happens.
hold_load() {
  kill -STOP "${pid_of[target]}"
  in_guest start_load $((++rounds))
}

thaw_target() { kill -CONT "${pid_of[target]}"; }

report() { passed "[$SECONDS s] $*"; }

finish() {
  (($? == 0)) || tail -n 20 "$scratch"/*.log >&2
  [[ ! -v pid_of[target] ]] || thaw_target 2>/dev/null || true
  clean_up
}

"$checkout/guest/install" curl e2fsprogs fio mount
[[ -n $binaries ]] || build_as_for_tests
trap finish EXIT
socket=$scratch/vhost.socket rounds=0 SECONDS=0
mkfifo {qmp,commands}.{in,out}
exec {to_qemu}<>qmp.in {from_qemu}<>qmp.out {to_guest}<>commands.in {from_guest}<>commands.out
