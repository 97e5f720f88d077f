#!/usr/bin/env bash
# Installs what `make test-deploy` needs and does not find, or names it.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv-deploy/bin:$PATH

lacks() { for tool in "$@"; do command -v "$tool" > /dev/null || return 0; done; return 1; }
give_up() { echo "make test-deploy needs $1" >&2; exit 1; }

[ "$(id -u)" = 0 ] || give_up "root, for namespaces and for building an image"
if lacks buildah debootstrap ip prometheus promtool; then
  lacks apt-get && give_up "buildah, debootstrap, ip, prometheus and promtool"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    buildah debootstrap iproute2 prometheus > /dev/null
fi
if lacks helm kubectl kube-apiserver etcd docker-compose; then
  lacks micromamba && give_up "micromamba, or helm, kubectl, kube-apiserver, etcd and docker-compose"
  micromamba create --quiet --yes --prefix "$PWD/.venv-deploy" --channel conda-forge \
    kubernetes-helm kubernetes-client 'kubernetes-server>=1.34' etcd docker-compose
fi
