# shellcheck shell=bash
# Runs the steps of .ci/run and .ci/full, and says how long each took.

# With nobody to ask, the machine is taken to be CI's own.
[[ -t 0 ]] || export ZCSTORE_MAY_REMOVE_PACKAGES=1

timings=()

minutes() { printf '%3d:%02d' $(($1 / 60)) $(($1 % 60)); }

# step COMMAND...: ends the script if it fails.
step() {
  local start=$SECONDS status=0
  printf '\n== [%s] %s\n' "$(minutes $start)" "$*"
  "$@" || status=$?
  timings+=("$(minutes $((SECONDS - start)))  $*")
  ((status != 0)) || return 0
  timings[-1]+='  FAILED'
  exit $status
}

print_timings() {
  printf '%s\n' '' "== the steps of $0" "${timings[@]}" "$(minutes $SECONDS)  in all"
}
trap print_timings EXIT
