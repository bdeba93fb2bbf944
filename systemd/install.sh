#!/usr/bin/env bash
# Installs, upgrades or removes the service. It asks nothing, and running it again is safe.
set -euo pipefail
umask 022

usage() {
  cat <<'TEXT'
Usage: sudo systemd/install.sh [OPTION...]

  --source URL     the camera for a first config (default: csi://0 on a Jetson, else usb://0)
  --config FILE    a first config to copy; use it for a camera with a password
  --train          add on-camera training (CPU torch); upgrades keep it
  --aggregator     install the fleet's aggregator instead of the camera service
  --no-gpu         leave TensorRT out
  --python PATH    the Python, 3.12 or later, for the agent
  --download DIR   only fill DIR for --wheels; run it on a connected board of the same kind
  --wheels DIR     install from DIR, without a network
  --root DIR       install below DIR, and touch no packages, users or services
  --uninstall      remove the program and the services; keep config and state
  --purge          remove config, state and users as well
TEXT
}

say() { printf '%s\n' "$*"; }
fail() { printf 'install.sh: %s\n' "$*" >&2 && exit 1; }

here=$(cd "$(dirname "$(readlink -f "$0")")" && pwd)
action=install service=edge-agent camera='' first_config='' python='' wheels='' root=''
train='' want_gpu=yes

while [ $# -gt 0 ]; do
  case $1 in
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --source | --config | --python | --download | --wheels | --root)
      [ -n "${2:-}" ] || fail "$1 needs a value; see --help"
      case $1 in
        --source) camera=$2 ;;
        --config) first_config=$2 ;;
        --python) python=$2 ;;
        --download) action=download wheels=$(realpath -m -- "$2") ;;
        --wheels) wheels=$(realpath -m -- "$2") ;;
        --root) root=$(realpath -m -- "$2") && root=${root%/} ;;
      esac
      shift
      ;;
    --train) train=yes ;;
    --aggregator) service=edge-aggregator ;;
    --no-gpu) want_gpu='' ;;
    --uninstall | --purge) action=${1#--} ;;
    -h | --help) usage && exit ;;
    *) fail "unknown option $1; see --help" ;;
  esac
  shift
done

prefix=$root/opt/edge-agent
units=$root/etc/systemd/system
config=$root/etc/edge-agent/config.toml

# Whether this run may change packages and users, and whether it may start services.
on_system() { [ -z "$root" ]; }
booted() { on_system && [ -d /run/systemd/system ]; }
offline() { [ "$action" = install ] && [ -n "$wheels" ]; }
on_jetson() { [ -e "$root/etc/nv_tegra_release" ]; }
as_service() { if on_system; then runuser -u "$service" -- "$@"; else "$@"; fi; }

# shellcheck source=systemd/environments.sh
. "$here/environments.sh"

check_options() {
  ! on_system || [ "$(id -u)" = 0 ] || fail "run it with sudo"
  [[ $root != *[![:alnum:]/._+-]* ]] || fail "--root takes only letters, digits and /._+-"
  [[ $camera != *@* ]] || fail "--source would show its password in ps; put it in a --config file"
  [ -z "$camera" ] || [ -z "$first_config" ] || fail "give --source or --config, not both"
  [ -z "$first_config" ] || [ -f "$first_config" ] || fail "$first_config: no such file"
  ! offline || [ -d "$wheels" ] || fail "$wheels: no such folder; fill one with --download"
}

add_user() {
  on_system || return 0
  id "$service" >/dev/null 2>&1 || useradd --system --user-group --no-create-home \
    --home-dir "/var/lib/$service" --shell /usr/sbin/nologin "$service"
  [ "$service" = edge-agent ] || return 0
  for group in video render; do
    ! getent group "$group" >/dev/null || usermod --append --groups "$group" "$service"
  done
}

add_private_folder() {
  mkdir -p "$1"
  chmod 700 "$1"
  # Recursive, for files that root copied in. Links are not followed.
  # Only where needed: the privacy ledger takes a new change time for a restored copy.
  ! on_system || find "$1" ! -user "$service" -exec chown -h "$service:" {} +
}

write_first_config() {
  if [ -e "$config" ]; then
    [ -z "$camera$first_config" ] || say "Keeping $config; edit it to change the camera."
    return
  fi
  on_jetson && default=csi://0 || default=usb://0
  [ ! -e "$camera" ] || camera=$(realpath -s -- "$camera")
  as_service "$release/bin/python" -I -m edge_agent.daemon.initial_config \
    "$config" "$root/var/lib/edge-agent" "${camera:-$default}" <"${first_config:-/dev/null}"
}

# Points `current` at a release in one step, so that a power cut leaves one or the other.
activate() {
  ln -sfn "$1" "$prefix/next"
  mv -T "$prefix/next" "$prefix/current"
}

install_unit() {
  local text
  text=$(sed -E "s#([= ])(/opt/edge-|/etc/edge-|/var/lib/edge-)#\\1$root\\2#g" "$here/$1.service")
  if [ "$text" != "$(cat "$units/$1.service" 2>/dev/null)" ]; then
    say "$text" >"$units/$1.service"
    changed=yes
  fi
  ln -sfn "../$1.service" "$units/multi-user.target.wants/$1.service"
  ln -sfn "$prefix/current/bin/$1" "$root/usr/local/bin/$1"
}

start_services() {
  booted || return 0
  systemctl daemon-reload
  if [ -z "$changed" ]; then
    systemctl start "${installed[@]}" || fail "it did not start; see \`journalctl -u $service\`"
  elif ! systemctl restart "${installed[@]}"; then
    if [ -n "$previous" ] && [ "$previous" != "$release" ]; then
      activate "$previous"
      systemctl restart "${installed[@]}" || true
      fail "the new release did not start, so the old one is back; see \`journalctl -u $service\`"
    fi
    fail "it did not start; see \`journalctl -u $service\`"
  fi
}

# An upgrade keeps --train and --aggregator.
recall_choices() {
  [ ! -e "$prefix/current/with-train" ] || train=yes
  [ ! -e "$units/edge-agent.service" ] || return 0
  if [ -e "$units/edge-aggregator.service" ] && [ -z "$camera$first_config" ]; then
    service=edge-aggregator
  fi
  [ "$service" = edge-agent ] || want_gpu=''
}

install_all() {
  recall_choices
  install_packages
  choose_python
  build_gpu_environment
  build_release

  add_user
  add_private_folder "$root/var/lib/$service"
  if [ "$service" = edge-agent ]; then
    add_private_folder "$(dirname "$config")"
    write_first_config
    as_service "$release/bin/edge-agent" run --config "$config" --check >/dev/null ||
      fail "the service was left as it was; correct $config and run this again"
  fi

  previous=$(readlink "$prefix/current" || true) changed='' installed=()
  [ "$previous" = "$release" ] || changed=yes
  activate "$release"
  mkdir -p "$units/multi-user.target.wants" "$root/usr/local/bin"
  for name in edge-agent edge-aggregator; do
    if [ "$name" = "$service" ] || [ -e "$units/$name.service" ]; then
      install_unit "$name"
      installed+=("$name")
    fi
  done
  start_services
  find "$prefix/releases" -mindepth 1 -maxdepth 1 ! -path "$release" -exec rm -rf {} +
  remove_unused_pythons

  say "Installed $("$release/bin/$service" --version). It starts at boot."
  if [ "$service" = edge-agent ]; then
    say "Check it: sudo -Hu edge-agent edge-agent doctor"
  elif [ ! -e "$root/var/lib/$service/aggregator.toml" ]; then
    say "Copy the files that \`edge-aggregator init\` made into /var/lib/$service, and run this again."
  fi
}

uninstall() {
  for name in edge-agent edge-aggregator; do
    if booted && [ -e "$units/$name.service" ]; then systemctl stop "$name"; fi
    rm -f "$units"/{,multi-user.target.wants/}"$name.service" "$root/usr/local/bin/$name"
    [ "$action" = purge ] || continue
    rm -rf "$root/var/lib/$name" "$root/etc/${name:?}"
    if on_system && id "$name" >/dev/null 2>&1; then userdel "$name"; fi
  done
  rm -rf "$prefix"
  ! booted || systemctl daemon-reload
  [ "$action" = purge ] || say "Removed. /etc/edge-agent and /var/lib/edge-* stay until --purge."
}

check_options
mkdir -p "$prefix"
exec 9<"$prefix"
flock --nonblock 9 || fail "another install.sh is running; wait for it"
# Not in /tmp, which may be small or forbid programs.
scratch=$prefix/scratch
rm -rf "$scratch" && mkdir "$scratch"
trap 'rm -rf "$scratch"' EXIT

case $action in
  install) install_all ;;
  download) download_wheels ;;
  *) uninstall ;;
esac
