# shellcheck shell=bash
# Finds or fetches what cargo needs to build for another CPU.

conda_rust_version=1.94

has_standard_library() {
  local folder
  folder=$("${RUSTC:-rustc}" --print target-libdir --target "$1" 2>/dev/null) &&
    compgen -G "$folder/libstd-*.rlib" >/dev/null
}

# A standard library works only with the compiler that built it, so both are fetched.
use_conda_rust() {
  local triple=$1
  local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/zcstore/rust-$conda_rust_version-$triple
  export RUSTC=$prefix/bin/rustc
  has_standard_library "$triple" && return
  command -v micromamba >/dev/null ||
    die "Rust has no $triple target; run 'rustup target add $triple', or install micromamba"
  rm -rf "$prefix"
  # The dependencies are a C toolchain, and the machine's own is used.
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    --no-deps "rust=$conda_rust_version" "rust-std-$triple=$conda_rust_version" \
    "rust-std-$(uname -m)-unknown-linux-gnu=$conda_rust_version" >&2 &&
    has_standard_library "$triple" && return
  die "cannot get Rust for $triple from rustup or from conda-forge; see their messages above"
}

# Exports cargo's settings for a CPU, as `uname -m` names it.
prepare_cross_build() {
  local cpu=$1 triple=$1-unknown-linux-gnu
  local linker=CARGO_TARGET_${cpu^^}_UNKNOWN_LINUX_GNU_LINKER
  export "$linker=${!linker:-$cpu-linux-gnu-gcc}" PKG_CONFIG_ALLOW_CROSS=1
  command -v "${!linker}" >/dev/null ||
    die "there is no ${!linker}; install gcc-${cpu/_/-}-linux-gnu and its C library"

  has_standard_library "$triple" && return
  command -v rustup >/dev/null && rustup target add "$triple" >&2 &&
    has_standard_library "$triple" && return
  echo "rustup cannot supply $triple, so conda-forge's Rust $conda_rust_version is used" >&2
  use_conda_rust "$triple"
}
