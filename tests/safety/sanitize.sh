#!/usr/bin/env bash
# Runs the handler's tests under AddressSanitizer and UBSan, on a temporary copy of the package.
# Usage: tests/safety/sanitize.sh <python> [pytest arguments]
set -euo pipefail

python=$("${1:?usage: $0 <python> [pytest arguments]}" -c 'import sys; print(sys.executable)')
shift
root=$(cd "$(dirname "$0")/../.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$root"
cp -r jaxtorch_prim kernels cuda tests setup.py pyproject.toml README.md LICENSE "$copy"
cd "$copy"
rm -f jaxtorch_prim/*.so

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g"
export CXX=${CXX:-g++}
CFLAGS=$flags CXXFLAGS=$flags LDFLAGS=$flags "$python" setup.py -q build_ext --inplace

# Python is not instrumented, so the runtime has to be loaded first, and libstdc++ with it, or
# the first C++ exception finds no __cxa_throw to intercept.
preload="$("$CXX" -print-file-name=libasan.so) $("$CXX" -print-file-name=libstdc++.so)"
# Python, torch and XLA free little at exit, so leaks are for stress.py to find.
export ASAN_OPTIONS="detect_leaks=0:log_path=$copy/report"
export UBSAN_OPTIONS="print_stacktrace=1:log_path=$copy/report"
# With malloc in place of Python's pools, a reference count that is too low shows as well.
export PYTHONMALLOC=malloc PYTHONPATH=$copy

"$python" - <<'PYTHON'
import importlib.machinery, pathlib

path = importlib.machinery.PathFinder.find_spec("_native", ["jaxtorch_prim"]).origin
binary = pathlib.Path(path).read_bytes()
assert b"__asan_report" in binary and b"__ubsan_handle" in binary, "not built with sanitizers"
PYTHON

if [ $# -eq 0 ]; then
  # The rest test Python, which the sanitizers only slow down.
  set -- tests/safety -k "test_call_errors or test_operand_limits or test_borrowed_memory \
    or outlive or eight_threads or denormal or in_flight or exported" \
    --deselect tests/safety/test_operand_limits.py::test_too_many_leaves_are_refused_quickly
fi
status=0
run() { LD_PRELOAD=$preload "$python" -m pytest -q -p no:cacheprovider "$@" || status=$?; }
# The pool would hide its tensors from the sanitizer, so it has a run of its own.
JAXTORCH_PRIM_MEMORY_POOL=0 run "$@"
run tests/runtime/test_pool.py -k their_neighbours
# A report from a child process counts even if its test passed.
if compgen -G "report.*" >/dev/null; then
  cat report.* >&2
  status=1
fi
exit "$status"
