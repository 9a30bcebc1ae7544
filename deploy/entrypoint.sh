#!/bin/sh
# Copy the kernels to NUMBA_CACHE_DIR: Numba needs a writable cache, and the root file system may be read-only.
set -eu
mkdir -p "$NUMBA_CACHE_DIR"
cp -R "$RULEWOOD_KERNELS/." "$NUMBA_CACHE_DIR"
exec rulewood "$@"
