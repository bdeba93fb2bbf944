# shellcheck shell=bash
# The RTSP server that the capture tests start.
[ -x .venv/mediamtx/bin/mediamtx ] ||
  micromamba create --quiet --yes --prefix "$PWD/.venv/mediamtx" -c conda-forge mediamtx=1.17.1
export PATH="$PATH:$PWD/.venv/mediamtx/bin"
