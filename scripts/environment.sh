# Sourced by the scripts: `use_environment MINOR [EXTRA]` installs this checkout into a virtual
# environment of Python 3.MINOR or later, and puts it first on PATH. Progress goes to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Without cached bytecode, every worker process compiles torch again.
unset PYTHONDONTWRITEBYTECODE

venv=$root/.venv
if [[ -e $venv && ! -d $venv/installed ]]; then
    venv=$root/.venv-scripts # .venv is the user's own, and so is its torch.
fi

is_python() { # INTERPRETER LOWEST_MINOR [HIGHEST_MINOR]
    "$1" -c "import sys; sys.exit(not (3, $2) <= sys.version_info[:2] <= (3, ${3:-99}))" 2>/dev/null
}

interpreters() {
    type -aP python3.{12..19} python3 python python3.11
    # pyenv's shims refuse versions that are not selected, so look behind them.
    compgen -G "$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-$HOME/.pyenv}")/versions/*/bin/python3"
    uv python find --system --no-project 3.12 2>/dev/null
}

find_python() { # LOWEST_MINOR. Prefers 3.12, then a later one.
    local found range python
    found=$(interpreters || true)
    for range in "12 12" "12 99" "$1 99"; do
        while IFS= read -r python; do
            if is_python "$python" $range && "$python" -c "import ensurepip" 2>/dev/null; then
                echo "$python"
                return
            fi
        done <<<"$found"
    done
    return 1
}

download_python() (
    echo "Found no suitable Python. Asking uv for 3.12." >&2
    tools=$(mktemp -d)
    trap 'rm -rf "$tools"' EXIT
    python3 -m pip install --quiet --disable-pip-version-check --target "$tools" uv >&2 || true
    PATH=$PATH:$tools/bin
    [[ -x $tools/bin/uv ]] && PATH=$tools/bin:$PATH
    uv python install --no-bin 3.12 >&2 && uv python find --system --no-project 3.12
)

create_environment() { # LOWEST_MINOR
    local python
    if ! python=$(find_python "$1" || download_python); then
        echo "This needs Python 3.$1 or later with its venv module. None is on PATH or in pyenv," \
            "and uv could not download one. Install Python 3.12 and try again." >&2
        exit 2
    fi
    echo "Creating $venv with $python" >&2
    rm -rf "$venv"
    mkdir -p "$venv/installed"
    echo '*' >"$venv/.gitignore"
    "$python" -m venv "$venv" >&2
}

install() ( # PIP_ARGUMENT ...
    cd "$root"
    pip=("$venv/bin/python" -m pip --disable-pip-version-check install)
    # uv is several times faster, but does not read pip's settings, such as a private index.
    "${pip[@]}" --quiet uv &&
        "$venv/bin/uv" pip install --python "$venv/bin/python" "$@" ||
        "${pip[@]}" "$@"
)

use_environment() {
    local stamp=$venv/installed/${2:-core} state
    is_python "$venv/bin/python" "$1" || create_environment "$1"
    state=$({ echo "$root" && cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum)
    if [[ $(cat "$stamp" 2>/dev/null) != "$state" ]]; then
        UV_COMPILE_BYTECODE=1 install --constraint constraints.txt --editable ".${2:+[$2]}" >&2
        echo "$state" | tee "$venv/installed/core" >"$stamp"
    fi
    export PATH=$venv/bin:$PATH
}

# The packages of environments/NAME.txt, and then this checkout, as a user would add it to them.
# uv links each package from its cache, so these environments share what they have in common.
use_pinned_environment() { # NAME
    local state
    venv=$root/.venvs/$1
    state=$({ echo "$root" && cat "$root/pyproject.toml" "$root/environments/$1.txt"; } | cksum)
    if [[ $(cat "$venv/installed/core" 2>/dev/null) != "$state" ]]; then
        create_environment 12
        install --requirement "environments/$1.txt" >&2
        "$venv/bin/python" -m pip list --format freeze >"$venv/installed/before-certify.txt"
        install --editable . hypothesis pytest pytest-timeout >&2
        echo "$state" >"$venv/installed/core"
    fi
    export PATH=$venv/bin:$PATH
}
