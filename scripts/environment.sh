# Sourced by run.sh and runtests.sh. `enter_environment EXTRAS` installs the checkout into .venv and activates it.

enter_environment() {
    local root venv wanted
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=$root/.venv
    if [[ ! -x $venv/bin/pip ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "monai-trt needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
            return 1
        }
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    wanted="$1 $root $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
    if ! grep -qsxF "$wanted" "$venv/installed"; then
        echo "Installing into $venv, which takes a few minutes the first time." >&2
        "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}"
        echo "$wanted" >>"$venv/installed"
    fi
    PATH=$venv/bin:$PATH
}
