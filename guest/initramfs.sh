# shellcheck shell=bash disable=SC2034,SC2154
# Packs a guest's initramfs. Sourced by guest/run, whose variables it shares.

# build_initramfs ROLE NUMBER MTU COMMAND... writes the archive to stdout.
build_initramfs() {
  local role=$1 number=$2 mtu=$3 command=("${@:4}")
  local root=$work/$role.root file order=100
  mkdir -p "$root"/{bin,modules}
  cp "$(command -v busybox)" "$root/bin/busybox"
  install -m 755 "$here/init" "$here/supervise" "$root"

  # Busybox may lack the decompressor that a module needs.
  while IFS= read -r file; do
    order=$((order + 1))
    case $file in
      *.xz) xz -dc "$file" ;;
      *.zst) zstd -qdcf "$file" ;;
      *) cat "$file" ;;
    esac >"$root/modules/$order.ko"
  done < <(module_files "${BOOT_MODULES[@]}")

  # Bash's own quoting carries any argument, which the kernel's command line would not.
  local directory=$PWD
  local environment=("PATH=$PATH" "HOME=${HOME:-/root}" "${environment[@]}")
  [[ -z $output ]] || environment+=("GUEST_OUTPUT=$output")
  declare -p role number mtu delay command directory environment output peer modules \
    RDMA_MODULES extra_modules >"$root/job"

  (cd "$root" && find . | cpio --quiet -o -H newc -R 0:0)
}
