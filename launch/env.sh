# shellcheck shell=bash
# Makes the environment if need be, and activates it. Usage, from bash:
#
#   source launch/env.sh [EXTRAS]      # such as: dev
#
# The environment is .venv in the checkout, or $FP8DIST_VENV. A new one is made with $PYTHON, or python3.

_fp8dist_environment() {
    local extras=${1:-} root venv stamp python=${PYTHON:-python3}
    root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd) || return
    venv=${FP8DIST_VENV:-$root/.venv}

    if [[ ! -f $venv/bin/activate ]]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "fp8dist needs Python 3.11 or later. Name one, as in: PYTHON=python3.12 $0" >&2
            return 1
        fi
        echo "Making the environment $venv" >&2
        "$python" -m venv "$venv" || return
    fi
    # shellcheck source=/dev/null
    source "$venv/bin/activate" || return

    # Written only after pip succeeds, and out of date once the dependencies or the checkout's place change.
    local wanted
    stamp=$VIRTUAL_ENV/.fp8dist-installed${extras:+-$extras}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        (cd -- "$root" && python -m pip install --editable ".${extras:+[$extras]}") >&2 || return
        printf '%s\n' "$wanted" >"$stamp"
    fi
}

_fp8dist_environment "${1:-}"
