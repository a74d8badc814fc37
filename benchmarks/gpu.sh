#!/bin/bash
# Runs the GPU tests and then the benchmark, with no network, in under 10 minutes.
# Usage: benchmarks/gpu.sh [tests | benchmark [arguments of gpu.py]]. A part that is named gets all of the time.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
part=${1:-all}
limit=${SECONDS_IN_ALL:-570}
status=0
export TEST_ON_GPU=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONUNBUFFERED=1
case $part in all | tests | benchmark) ;; *) echo "Give tests, benchmark or nothing, not $part." >&2; exit 2 ;; esac

build() {
  local site=$PWD/build/gpu/site
  rm -rf "$site" && mkdir -p "$site/shardwise-0.dist-info" && cp -r src/shardwise "$site" || return
  printf 'Metadata-Version: 2.1\nName: shardwise\nVersion: 0\n' > "$site/shardwise-0.dist-info/METADATA"
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
  # Optimized, since weights are quantized on the CPU while they load.
  cmake -S . -B build/gpu/cmake -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
    -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" &&
    timeout 200 cmake --build build/gpu/cmake --parallel "$(nproc)" &&
    cmake --install build/gpu/cmake --prefix "$site"
}

run_tests() { # takes seconds, and then pytest's arguments
  timeout -k 5 -s INT "$(($1 > 1 ? $1 : 1))" "$python" -m pytest -m gpu --tier all -v -rsP --tb=short --show-capture=all "${@:2}" || status=1
}

if ! "$python" -c 'import shardwise._native' 2> /dev/null; then
  echo "== Building the native module"
  mkdir -p build/gpu
  build > build/gpu/log 2>&1 || { tail -20 build/gpu/log; echo "It was not built, so ranks meet through gloo."; status=1; }
fi

if [ "$part" != benchmark ]; then
  echo "== Tests, after $SECONDS s"
  timeout 90 "$python" -m shardwise doctor
  end=$([ "$part" = tests ] && echo "$limit" || echo $((SECONDS + (limit - SECONDS) / 2)))
  workers=$("$python" -c 'import os, xdist; print("-n", min(12, len(os.sched_getaffinity(0))))' 2> /dev/null)
  paths=(tests/gpu tests/backends/test_*.py tests/backends/cuda tests/backends/reference)
  # shellcheck disable=SC2086
  run_tests $((end - SECONDS - 55)) $workers "${paths[@]}" --ignore tests/gpu/test_memory.py
  run_tests $((end - SECONDS)) tests/gpu/test_memory.py
fi

if [ "$part" != tests ]; then
  echo "== Benchmark, after $SECONDS s"
  "$python" benchmarks/gpu.py --seconds $((limit - SECONDS)) "${@:2}" || status=1
fi
echo "== Ended after $SECONDS s"
exit $status
