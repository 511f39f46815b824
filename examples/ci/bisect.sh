#!/usr/bin/env bash
# For `git bisect run`: bisect.sh GOOD_RUN CONFIG [--trust FILE] [--require-same-bits]
# A commit is bad if it breaks the parity of GOOD_RUN, or with the last option, if it moves a bit.
# FILE lists the key that signed GOOD_RUN, if that is not this user's own.
# Keep this file, GOOD_RUN and FILE outside the repository, where no checkout changes them.
set -u
if (($# < 2)); then
    echo "Usage: $0 GOOD_RUN CONFIG [--trust FILE] [--require-same-bits]" >&2
    exit 255
fi
good=$1 config=$2
shift 2
trust=() options=()
while (($#)); do
    case $1 in
    --trust) trust+=("--trust=${2-}") && shift ;;
    --trust=*) trust+=("$1") ;;
    *) options+=("$1") ;;
    esac
    shift
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

certify verify "$good" "${trust[@]}" || exit 255 # A baseline that does not pass stops the search.
# From here on, a key of this call alone signs both the baseline's copy and the run.
key=$scratch/key
certify keygen "$key" >/dev/null && mkdir "$scratch/good" &&
    cp "$good"/{report.json,evidence.safetensors} "$scratch/good" &&
    certify sign "$scratch/good" --key "$key" >/dev/null || exit 255

certify run "$config" --out "$scratch/run" --key "$key"
(($? <= 1)) || exit 125 # Bad input or a crash says nothing of this commit: skip it.
# An installed copy of the code would give every commit the same result.
certify verify "$scratch/run" --trust "$key.pub" --commit "$(git rev-parse HEAD)" |
    grep "problem: the commit holds another version" >&2 && exit 255
certify compare "$scratch/good" "$scratch/run" --trust "$key.pub" "${options[@]}"
case $? in
0) exit 0 ;;
1) exit 1 ;;
3) exit 125 ;; # The runs are not comparable.
*) exit 255 ;;
esac
