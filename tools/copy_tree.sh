#!/usr/bin/env bash
# Mirrors the working tree into a folder, keeping that folder's build/ for an incremental build.
set -euo pipefail
mkdir -p "$1"
find "$1" -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C "$1"
