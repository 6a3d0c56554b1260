# shellcheck shell=bash
# A Linux guest that can migrate, since it has nothing but an initramfs and its disks. Each host is a
# folder with an export for each disk.
script=$(realpath "$0")
# shellcheck source=tests/scripts/lib/stack.sh
source "${script%/*}/lib/stack.sh"
# shellcheck source=/dev/null
source "$checkout/guest/kernel.sh"

(($# == 0)) || die 'this takes no arguments'
PATH=$PATH:/usr/sbin:/sbin
cd "$scratch" || exit

# Zeroing a page before its read would put it into QEMU's own log.
readonly KERNEL_ARGUMENTS='console=ttyS0 quiet loglevel=6 panic=-1 mitigations=off no_timer_check tsc=reliable init_on_alloc=0 nokaslr'
# Without KVM, QEMU 7.2 misses some of a guest's own stores in a migration, unless the size of its memory
# is no multiple of 256 KiB. These sizes are in KiB.
readonly ODD=8
disks=(vda vdb) memory=$((128 * 1024 + ODD)) cpus=2 guests=0
declare -A host_of to_qemu from_qemu

# pack_guest MODULE...: makes an initramfs of the folder `root`.
# shellcheck disable=SC2034 # guest/kernel.sh uses these.
pack_guest() {
  local file order=100 work=$scratch cache=${XDG_CACHE_HOME:-$HOME/.cache}/zcstore-guest/kernel
  [[ -d $cache ]] || "$checkout/guest/run" true
  kernel=$cache/vmlinuz modules=$cache/modules
  index_modules
  mkdir -p root/{bin,dev,modules,proc,sys}
  cp "$(command -v busybox)" root/bin
  install "${script%/*}/lib/movable-init" root/init
  for file in $(module_files virtio_pci "$@"); do
    order=$((order + 1))
    xz -dcf "$file" >root/modules/$order
  done
  (cd root && find . | cpio --quiet -o -H newc -R 0:0) >initramfs
}

# Makes the pool `vms` with the disks that the guest verifies, and serves it.
serve_disks() {
  local disk window
  mkdir -p vms root/sums
  head -c 16M /dev/urandom >image
  for window in 0 1 2 3; do
    dd if=image bs=4M skip=$window count=1 status=none | md5sum >root/sums/$window
  done
  for disk in "${disks[@]}"; do
    cp image "vms/$disk"
    truncate --size 32M "vms/$disk"
  done
  transport=tcp
  start_target 0 --pool vms=vms
}

# start_export HOST DISK: with the flags in `route`, or with those that it has had before.
start_export() {
  local flags
  mkdir -p "$1/$2"
  [[ -e $1/$2/flags ]] || echo "${route[*]}" >"$1/$2/flags"
  read -ra flags <"$1/$2/flags"
  start_role "$1-$2" "$binaries/zcstore" vhost --migratable --socket "$1/$2/socket" --volume "vms/$2" \
    --io-timeout "${io_timeout-60s}" "${flags[@]}"
}

start_host() {
  local disk
  for disk in "${disks[@]}"; do start_export "$1" "$disk"; done
}

# qmp GUEST COMMAND [ARGUMENTS]: prints the answer.
qmp() {
  local message
  echo "{\"execute\": \"$2\", \"arguments\": {${3-}}}" >&"${to_qemu[$1]}"
  while read -r -t 120 -u "${from_qemu[$1]}" message; do
    [[ $message != '{"error"'* ]] || die "QEMU said: $message"
    [[ $message != '{"return"'* ]] || { echo "$message" && return; }
  done
  die "gave up waiting for QEMU to answer $2"
}

tell() { qmp "$@" >/dev/null; }

# start_guest HOST [QEMU-ARGUMENT...]: sets `new` to its name.
start_guest() {
  local disk input output arguments=()
  new=guest$((++guests))
  for disk in "${disks[@]}"; do
    arguments+=(-chardev "socket,id=$disk,path=$1/$disk/socket,reconnect=1" -device "vhost-user-blk-pci,chardev=$disk")
  done
  mkfifo "$new".{in,out}
  exec {input}<>"$new.in" {output}<>"$new.out"
  host_of[$new]=$1 to_qemu[$new]=$input from_qemu[$new]=$output
  start "$new" setpriv --pdeathsig KILL qemu-system-x86_64 -nodefaults -no-user-config -display none \
    -accel tcg -cpu max -smp $cpus -m ${memory}k -machine memory-backend=memory \
    -object "memory-backend-memfd,id=memory,size=${memory}k,share=on" \
    -kernel "$kernel" -initrd initramfs -append "$KERNEL_ARGUMENTS" -serial "file:$new.console" \
    -chardev "pipe,id=qmp,path=$new" -mon chardev=qmp,mode=control "${arguments[@]}" "${@:2}"
  pid_of[$new]=$!
  tell "$new" qmp_capabilities
}

boot() {
  start_guest "$@"
  guest=$new
}

rounds_of() { grep -c "^round $2" "$1.console" || true; }

# has_rounds GUEST DISK COUNT
has_rounds() {
  ! grep -E 'FAILED|I/O error' "$1.console" >&2 || die 'the guest has failed'
  (($(rounds_of "$1" "$2") >= $3)) || { sleep 0.1 && false; }
}

# The guest checks all that it has in its cache, and more.
is_verified() {
  local disk
  for disk in "${disks[@]}"; do
    eventually has_rounds "$guest" "$disk" $(($(rounds_of "$guest" "$disk") + 2))
  done
}

other_host() { [[ ${host_of[$guest]} == a ]] && echo b || echo a; }

# begin_migration BYTES-A-SECOND [QEMU-ARGUMENT...]: to the other host, where it is `new`.
begin_migration() {
  start_guest "$(other_host)" -incoming defer "${@:2}"
  tell "$new" migrate-incoming "\"uri\": \"unix:$new.incoming\""
  set_bandwidth "$1"
  tell "$guest" migrate "\"uri\": \"unix:$new.incoming\""
}

set_bandwidth() { tell "$guest" migrate-set-parameters "\"max-bandwidth\": $1"; }

# migration_is STATUS
migration_is() {
  local answer
  answer=$(qmp "$guest" query-migrate) || exit
  [[ $answer != *'"status": "failed"'* || $1 == failed ]] || die "the migration has failed: $answer"
  [[ $answer == *"\"status\": \"$1\""* ]] || { sleep 0.05 && false; }
}

has_arrived() { [[ $(qmp "$new" query-status) != *inmigrate* ]]; }

finish_migration() {
  eventually migration_is completed
  eventually has_arrived
  crash "$guest"
  guest=$new
}

report() { passed "[$SECONDS s] $*"; }

before_clean_up() { :; }

finish() {
  (($? == 0)) || tail -n 12 "$scratch"/{[ab]-*,target*}.log "$scratch/${guest-}".{log,console} >&2 || true
  before_clean_up
  clean_up
}

"$checkout/guest/install" xz-utils
[[ -n $binaries ]] || build_as_for_tests
trap finish EXIT
patience=120 SECONDS=0
