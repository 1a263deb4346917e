#!/bin/sh
# Installs the gpuyard agent in an environment of its own, then runs `gpuyard-agent join` with
# this script's arguments. Without any, it only upgrades the agent that is there.
# It is all one function, so that half a download does nothing.
set -eu

install_and_join() {
    if [ "$(id -u)" = 0 ]; then home=/opt/gpuyard-agent; else home=$HOME/.local/share/gpuyard-agent; fi
    home=${GPUYARD_AGENT_HOME:-$home}
    for python in python3 python3.14 python3.13 python3.12 python3.11 none; do
        "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if [ "$python" = none ]; then
        echo "The agent needs Python 3.11 or later with venv (Debian and Ubuntu: python3-venv)." >&2
        exit 1
    fi
    echo "Installing the agent in $home"
    "$python" -m venv "$home"
    base64 -d >"$home/{{ wheel_name }}" <<'WHEEL'
{{ wheel }}WHEEL
    "$home/bin/pip" install --quiet --disable-pip-version-check --force-reinstall "$home/{{ wheel_name }}"
    if [ $# = 0 ]; then
        echo "Installed. Restart the agent; its jobs run on."
        exit
    fi
    exec "$home/bin/gpuyard-agent" join "$@"
}

install_and_join "$@" </dev/null
