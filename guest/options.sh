# shellcheck shell=bash disable=SC2034
# The command line of guest/run, which sources this file and reads the variables it sets.

usage() {
  cat <<'END'
Usage: guest/run [OPTIONS] [--] COMMAND [ARG...]

Runs COMMAND as root in a throw-away QEMU guest with the Soft-RoCE device rxe0 on eth0
(192.0.2.1, 2001:db8::1). The guest sees the host's files; what it writes is discarded.

  --output DIR       a host folder that guests really write to, also named by $GUEST_OUTPUT
  --env NAME=VALUE   set an environment variable (repeatable)
  --module NAME      load a kernel module before the command (repeatable)
  --mtu N            the MTU of eth0 [9000]
  --cpus N           processors of each guest [2]
  --memory MIB       memory of each guest [4096]
  --timeout SECONDS  the limit for the boot and the command together [600]
  --peer 'COMMAND'   run a bash command in a second guest (192.0.2.2, 2001:db8::2)
  --peer-mtu N       the MTU of the second guest [as --mtu]
  --delay MS         hold every packet between the two guests for this long [0]
  --vhost-user-blk SOCKET
                     give the first guest this vhost-user-blk device as /dev/vda
  --qemu ARGUMENT    add an argument to the first guest's QEMU (repeatable)
  --kernel-package NAME
                     boot this package's kernel [linux-image-amd64]
  --kernel VMLINUZ   boot this kernel instead of Debian's; needs --modules
  --modules DIR      that kernel's lib/modules/VERSION folder
  --kvm              use KVM instead of emulation
  --help             show this text

The exit status is the command's, 124 on timeout, or 125 if the runner or a guest failed.
END
}

# check_number OPTION VALUE MIN MAX
check_number() {
  if [[ ! $2 =~ ^[1-9][0-9]{0,8}$ ]] || (($2 < $3 || $2 > $4)); then
    die "$1 got '$2'; give a whole number from $3 to $4"
  fi
}

parse_options() {
  output='' peer='' kernel='' modules='' peer_mtu='' delay='' vhost_socket='' kernel_package=''
  mtu=9000 cpus=2 memory=4096 timeout=600 accelerator=tcg,thread=multi
  environment=() extra_modules=() qemu_arguments=()

  while [[ ${1-} == -* ]]; do
    local option=$1
    shift
    case $option in
      --) break ;;
      -h | --help) usage && exit ;;
      --kvm) accelerator=kvm && continue ;;
      --*=*) set -- "${option%%=*}" "${option#*=}" "$@" && continue ;;
      --output) output=${1-} ;;
      --env) environment+=("${1-}") ;;
      --module) extra_modules+=("${1-}") ;;
      --mtu) mtu=${1-} ;;
      --cpus) cpus=${1-} ;;
      --memory) memory=${1-} ;;
      --timeout) timeout=${1-} ;;
      --peer) peer=${1-} ;;
      --peer-mtu) peer_mtu=${1-} ;;
      --delay) delay=${1-} ;;
      --vhost-user-blk) vhost_socket=${1-} ;;
      --qemu) qemu_arguments+=("${1-}") ;;
      --kernel-package) kernel_package=${1-} ;;
      --kernel) kernel=${1-} ;;
      --modules) modules=${1-} ;;
      *) die "unknown option $option; --help lists the options" ;;
    esac
    [[ -n ${1-} && $1 != --* ]] || die "$option needs a value; see --help"
    shift
  done
  (($#)) || die "no command; try guest/run ibv_devinfo, or see --help"
  command=("$@")
  check_options
}

check_options() {
  [[ -z $peer_mtu || -n $peer ]] || die "--peer-mtu is for a second guest; add --peer COMMAND"
  peer_mtu=${peer_mtu:-$mtu}
  if [[ -n $delay ]]; then
    [[ -n $peer ]] || die "--delay is for the link to a second guest; add --peer COMMAND"
    check_number --delay "$delay" 1 1000
    extra_modules+=(sch_netem)
  fi
  check_number --mtu "$mtu" 576 65535
  check_number --peer-mtu "$peer_mtu" 576 65535
  check_number --cpus "$cpus" 1 255
  check_number --memory "$memory" 256 1048576
  check_number --timeout "$timeout" 1 999999999

  local setting
  for setting in "${environment[@]}"; do
    [[ $setting =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || die "--env got '$setting'; write NAME=VALUE"
  done

  if [[ $accelerator == kvm && ! -w /dev/kvm ]]; then
    die "--kvm cannot use /dev/kvm; get write access to it, or leave --kvm out"
  fi

  [[ $kernel_package =~ ^(linux-image-[a-z0-9.+-]+)?$ ]] ||
    die "--kernel-package got '$kernel_package'; give one such as linux-image-6.12-amd64"

  if [[ -n $kernel$modules ]]; then
    [[ -z $kernel_package ]] || die "--kernel and --kernel-package each choose a kernel; give one"
    [[ -n $kernel && -n $modules ]] || die "--kernel and --modules go together; give both"
    [[ -f $kernel && -r $kernel ]] || die "cannot read '$kernel'; give --kernel a vmlinuz file"
    [[ -f $modules/modules.builtin ]] ||
      die "'$modules' has no modules.builtin; give --modules a lib/modules/VERSION folder"
    kernel=$(realpath -- "$kernel") modules=$(realpath -- "$modules")
  fi

  if [[ -n $vhost_socket ]]; then
    [[ -S $vhost_socket ]] || die "'$vhost_socket' is no socket; start the device's back end first"
    vhost_socket=$(realpath -- "$vhost_socket")
    extra_modules+=(virtio_blk)
  fi

  case $(pwd -P)/ in
    /dev/* | /proc/* | /sys/*) die "guests do not see the host's $PWD; run from another folder" ;;
  esac

  if [[ -n $output ]]; then
    if ! mkdir -p -- "$output" || [[ ! -w $output ]]; then
      die "cannot write to '$output'; give --output a folder of your own"
    fi
    output=$(realpath -- "$output")
    [[ $output != / ]] || die "--output / would expose the whole host; give a folder below it"
  fi
}
