# shellcheck shell=bash
# What the packaging scripts have in common.

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
programs=(zcstore target_rdma comch_to_rdma initiator_comch)

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Runs `cargo build` with these arguments, and prints the folder that holds its binaries. Cargo
# is asked, since the user's configuration can put them anywhere.
cargo_build() {
  local messages binary
  command -v cargo >/dev/null || die 'there is no cargo; install Rust 1.94 or later'
  messages=$(cd "$checkout" && cargo build --locked --message-format=json-render-diagnostics "$@") ||
    exit
  binary=$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$messages" | tail -n 1)
  [[ -n $binary ]] || die 'cargo built no program'
  dirname "$binary"
}

# Builds the four programs for a CPU, as `uname -m` names it, and prints their folder. The other
# arguments go to cargo.
build_programs() (
  cpu=$1
  shift
  if [[ $cpu != "$(uname -m)" ]]; then
    # shellcheck source=packaging/cross.sh
    source "$checkout/packaging/cross.sh"
    prepare_cross_build "$cpu"
    set -- --target "$cpu-unknown-linux-gnu" "$@"
  fi
  cargo_build "${programs[@]/#/--package=}" "$@"
)
