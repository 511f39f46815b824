#!/usr/bin/env bash
# For `git bisect run`: bisect.sh GOOD_RUN CONFIG [--require-same-bits]
# A commit is bad if it breaks the parity of GOOD_RUN, or with the option, if it moves a bit.
# Keep this file and GOOD_RUN outside the repository, where no checkout changes them.
set -u
good=$1 config=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

unset CERTIFY_SIGNING_KEY # `compare` trusts this user's own key, so sign with that.
certify verify "$good" || exit 255 # A baseline that does not pass stops the search.
certify run "$config" --out "$scratch/run"
(($? <= 1)) || exit 125 # Bad input or a crash says nothing of this commit: skip it.
certify compare "$good" "$scratch/run" "$@" || exit $(($? == 1 ? 1 : 255))
