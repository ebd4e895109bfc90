#!/usr/bin/env bash
# Builds the torch-free tester in several ways, and checks that each gives the committed digests.
# Usage: scripts/test_isas.sh [STEP...]
#
#   library            the very objects that scripts/setup.sh compiled, at every thread count
#   gcc, clang         the same, compiled anew
#   arm-gcc, arm-clang under qemu
#   simde              the VNNI and AMX sets, under emulation
#   asan, tsan, fuzz   Clang's sanitizers, and the fuzzer of packed bytes
#   others             all that this host needs beside `library`; the default is both
#   operators          csrc/ops too under ASan and UBSan: its tests, and the fuzzer of its arguments
#   callers            csrc/ops under TSan, while several threads call one program
#   install            fetches the tools, on Debian or Ubuntu
#
# FUZZ_SECONDS sets the length of a fuzzer's run.
set -euo pipefail
cd "$(dirname "$0")/.."

SANITIZE="-O1 -fPIC -gline-tables-only -DFAKELOWP_SANITIZING"
ASAN="$SANITIZE -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-coverage=trace-cmp"
ASAN+=" -fno-sanitize-recover=all"
TSAN="$SANITIZE -fsanitize=thread"

build() { # folder, compiler, flags, program, further variables for make
  make -s -j"$(getconf _NPROCESSORS_ONLN)" -f tests/native/Makefile \
    OUT="build/native/$1" CXX="$2" FLAGS="$3" "build/native/$1/${4:-tester}" "${@:5}"
}

check() { # label, the set that must be the last one available (or "any"), command
  local label=$1 last=$2 result sets
  shift 2
  result="$("$@")"
  sets="${result%%$'\n'*}"
  printf '%-28s %s\n' "$label" "$sets"
  if ! diff tests/native/digest.txt - <<<"${result#*$'\n'}"; then
    echo "FAILED: these digests differ from the committed ones" >&2
    exit 1
  elif [ "$last" != any ] && [ "${sets##* }" != "$last" ]; then
    echo "FAILED: expected $last to be the fastest set" >&2
    exit 1
  fi
}

check_arm() { # folder
  check "$1, qemu Cortex-A53" neon qemu-aarch64 -cpu cortex-a53 "build/native/$1/tester" --two-threads &
  check "$1, qemu with i8mm" neon_i8mm qemu-aarch64 -cpu max,sve=off,pauth=off "build/native/$1/tester" --two-threads
  wait $!
  # That ran every set. A CPU in between has only to choose rightly.
  [ "$(qemu-aarch64 -cpu neoverse-n1 "build/native/$1/tester" --sets)" = "sets: portable neon neon_dot" ]
}

check_host() { # folder
  check "$1" any "build/native/$1/tester"
  if [ "$(uname -m)" = x86_64 ]; then
    check "$1, qemu Nehalem" portable qemu-x86_64 -cpu Nehalem "build/native/$1/tester" --two-threads
  fi
}

# Builds a copy of the package with a sanitizer, and runs Python in it.
sanitized_python() { # sanitizer, its flags, arguments for Python
  local folder="$PWD/build/native/$1/package" python="$PWD/.venv/bin/python" runtime
  build "$1" clang++ "$2" operators.so TORCH="$("$python" -c 'import torch; print(torch.__path__[0])')"
  rm -rf "$folder" && mkdir "$folder" && cp -r torch_fakelowp tests scripts pyproject.toml "$folder"
  cp "build/native/$1/operators.so" "$folder/torch_fakelowp/_C.abi3.so"
  runtime="$(clang++ -print-file-name="libclang_rt.$1-$(uname -m).so")"
  # Clang 14's runtime for TSan crashes when it is preloaded, and GCC's has the same interface.
  [ "$1" != tsan ] || runtime="$(g++ -print-file-name=libtsan.so)"
  (cd "$folder" && setarch -R env PYTHONPATH="$folder" \
    LD_PRELOAD="$runtime $(clang++ -print-file-name=libstdc++.so)" "$python" "${@:3}")
}

check_operators() {
  # torch is compiled without the tables that the check of virtual calls reads.
  local flags="$ASAN -fno-sanitize=vptr,function" pytest=(-m pytest -q --capture=sys)
  export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024:hard_rss_limit_mb=8192
  sanitized_python asan "$flags" tests/argument_fuzzer.py "${FUZZ_SECONDS:-20}"
  # Under ASan a failed `new` ends the process, where it would otherwise throw.
  FAKELOWP_EXAMPLES=10 sanitized_python asan "$flags" "${pytest[@]}" tests/ops tests/program \
    tests/generation -k "not portable and not failed_allocation"
}

# TSan cannot see how OpenMP's threads wait for each other, so here each caller works alone. The
# step `tsan` checks the team.
check_callers() {
  OMP_NUM_THREADS=1 sanitized_python tsan "$TSAN" \
    -m pytest -q --capture=sys tests/program/test_running_programs.py -k several_threads
}

run_step() {
  case $1 in
    install)
      apt-get update -qq
      apt-get install -y -qq make g++ clang libclang-rt-dev libsimde-dev qemu-user g++-aarch64-linux-gnu >/dev/null
      ;;
    library)
      scripts/setup.sh
      build library "${CXX:-c++}" -O1 tester CORE_OUT=build/objects
      check_host library
      ;;
    gcc) build gcc g++ -O3; check_host gcc ;;
    clang) build clang clang++ -O2; check clang any build/native/clang/tester ;;
    arm-gcc) build arm-gcc aarch64-linux-gnu-g++ "-O3 -static"; check_arm arm-gcc ;;
    arm-clang)
      build arm-clang "clang++ --target=aarch64-linux-gnu" "-O2 -static -Qunused-arguments"
      check_arm arm-clang
      ;;
    simde)
      build simde g++ "-O1 -DFAKELOWP_SANITIZING -DFAKELOWP_EMULATE_VNNI"
      check "gcc, SIMDe" amx build/native/simde/tester --two-threads
      ;;
    asan) build asan clang++ "$ASAN"; check "ASan and UBSan" any build/native/asan/tester --two-threads ;;
    tsan)
      build tsan clang++ "$TSAN"
      # TSan cannot place its shadow memory under some kernels' address randomization.
      check TSan any setarch -R build/native/tsan/tester --concurrent
      ;;
    fuzz)
      build asan clang++ "$ASAN" fuzzer
      mkdir -p build/native/corpus
      build/native/asan/fuzzer build/native/corpus -seed=1 -max_len=128 -len_control=0 -timeout=20 \
        -max_total_time="${FUZZ_SECONDS:-20}" -artifact_prefix=build/native/ 2>build/native/fuzz.log ||
        { tail -n 60 build/native/fuzz.log; exit 1; }
      echo "fuzzer: $(tail -n 1 build/native/fuzz.log)"
      ;;
    operators) scripts/setup.sh models test; check_operators ;;
    callers) scripts/setup.sh models test; check_callers ;;
    others)
      if [ "$(uname -m)" = x86_64 ]; then
        run_step arm-gcc
        grep -qw amx_int8 /proc/cpuinfo && grep -qw avx_vnni /proc/cpuinfo || run_step simde
      fi
      for each in asan tsan fuzz; do run_step "$each"; done
      ;;
    *) echo "unknown step: $1" >&2 && exit 2 ;;
  esac
}

[ $# -gt 0 ] || set -- library others
for step in "$@"; do run_step "$step"; done
