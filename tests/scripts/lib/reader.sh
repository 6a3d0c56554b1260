#!/usr/bin/env bash
# Types the commands of a manual page into one shell, as its reader would.
# Usage: reader.sh PAGE LOG-FOLDER
#
# - Each line of an `sh` block is a command, and so is each `$ ` line of a `console` block.
# - The other lines of a `console` block, and those of a `text` block, are what the last command
#   prints. It may print more lines between them, and `...` stands for any text.
# - A command must succeed, unless it ends in `# exits with STATUS`.
# - After a command that ends in `# prints: LINE`, the reader waits for that line.
# - An export in the foreground never ends, so the reader waits until it is ready and leaves it.
# - Any other block must follow a line `<!-- not run: REASON -->`.
set -um -o pipefail

readonly page=$1 logs=$2
number=0 block='' previous='' output=/dev/null shown=()

fail() {
  echo "${page##*/}, line $number: $*" >&2
  tail -n 30 "$logs"/* >&2
  exit 1
}

# has_printed LINE...
has_printed() {
  local line pattern
  while (($#)) && { IFS= read -r line || [[ -n $line ]]; }; do
    pattern=$(sed 's/[][*?\\(]/\\&/g; s/\.\.\./*/g' <<<"$1")
    # shellcheck disable=SC2053 # It is a pattern.
    [[ $line != $pattern ]] || shift
  done <"$output"
  (($# == 0))
}

await_line() {
  local deadline=$((SECONDS + 60))
  until has_printed "$1"; do
    ((SECONDS < deadline)) || fail "the command did not print '$1'"
    sleep 0.1
  done
}

check_shown() {
  has_printed "${shown[@]}" || fail "the command did not print:$(printf '\n%s' "${shown[@]}")"
  shown=()
}

run() {
  local command=$1 expected=0 awaited='' status=0
  [[ ! $command =~ '# exits with '([0-9]+)$ ]] || expected=${BASH_REMATCH[1]}
  [[ ! $command =~ '# prints: '(.+) ]] || awaited=${BASH_REMATCH[1]}
  if [[ $command =~ ^(zcstore\ (nbd|ublk|vhost)\ [^\&#]*)(#.*)?$ ]]; then
    command="${BASH_REMATCH[1]} &" awaited='ready on ...'
  fi
  echo "\$ $1"
  printf -v output '%s/line-%04d' "$logs" "$number"
  eval "$command" </dev/null &>"$output" 3<&- || status=$?
  ((status == expected)) || fail "the command ended with status $status"
  [[ -z $awaited ]] || await_line "$awaited"
}

open_block() {
  block=$1
  if [[ $previous == '<!-- not run: '?*' -->' ]]; then
    block=skipped
  elif [[ ! $block =~ ^(sh|console|text)$ ]]; then
    fail "make this an sh, console or text block, or put <!-- not run: REASON --> before it"
  fi
}

while IFS= read -r -u 3 line; do
  ((++number))
  if [[ $line =~ ^\ *(\`\`\`|~~~)(.*) ]]; then
    if [[ -z $block ]]; then open_block "${BASH_REMATCH[2]}"; else check_shown && block=''; fi
  else
    case $block:$line in
      sh:?*) run "$line" ;;
      'console:$ '*) check_shown && run "${line#'$ '}" ;;
      console:* | text:*) shown+=("$line") ;;
    esac
  fi
  previous=${line:-$previous}
done 3<"$page"
[[ $output != /dev/null ]] || fail 'the page has no commands'
