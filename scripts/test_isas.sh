#!/usr/bin/env bash
# Builds the torch-free tester in several ways, and checks that each gives the committed digests.
# Usage: scripts/test_isas.sh [STEP...]
# Steps: gcc clang arm-gcc arm-clang simde asan tsan fuzz. The default is all that this host needs,
# less clang and arm-clang, since the sanitizers' builds check Clang's digests already.
# On Debian or Ubuntu, `install` fetches the tools. FUZZ_SECONDS sets the length of the fuzzer's run.
set -euo pipefail
cd "$(dirname "$0")/.."

SANITIZE="-O1 -gline-tables-only -DFAKELOWP_SANITIZING"
ASAN="$SANITIZE -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-coverage=trace-cmp"
ASAN+=" -fno-sanitize-recover=all"

build() { # folder, compiler, flags, program
  make -s -j"$(getconf _NPROCESSORS_ONLN)" -f tests/native/Makefile \
    OUT="build/native/$1" CXX="$2" FLAGS="$3" "build/native/$1/${4:-tester}"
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

run_step() {
  case $1 in
    install)
      apt-get update -qq
      apt-get install -y -qq make g++ clang libclang-rt-dev libsimde-dev qemu-user g++-aarch64-linux-gnu >/dev/null
      ;;
    gcc)
      build gcc g++ -O3
      check gcc any build/native/gcc/tester
      if [ "$(uname -m)" = x86_64 ]; then
        check "gcc, qemu Nehalem" portable qemu-x86_64 -cpu Nehalem build/native/gcc/tester --two-threads
      fi
      ;;
    clang) build clang clang++ -O2; check clang any build/native/clang/tester ;;
    arm-gcc) build arm-gcc aarch64-linux-gnu-g++ "-O3 -static"; check_arm arm-gcc ;;
    arm-clang)
      build arm-clang "clang++ --target=aarch64-linux-gnu" "-O2 -static -Qunused-arguments"
      check_arm arm-clang
      ;;
    simde)
      build simde g++ "-O1 -DFAKELOWP_SANITIZING -DFAKELOWP_EMULATE_VNNI"
      check "gcc, SIMDe" avx512 build/native/simde/tester --two-threads
      ;;
    asan) build asan clang++ "$ASAN"; check "ASan and UBSan" any build/native/asan/tester --two-threads ;;
    tsan)
      build tsan clang++ "$SANITIZE -fsanitize=thread"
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
    *) echo "unknown step: $1" >&2 && exit 2 ;;
  esac
}

if [ $# -eq 0 ]; then
  set -- gcc
  if [ "$(uname -m)" = x86_64 ]; then
    set -- "$@" arm-gcc
    grep -qw avx512_vnni /proc/cpuinfo && grep -qw avx_vnni /proc/cpuinfo || set -- "$@" simde
  fi
  set -- "$@" asan tsan fuzz
fi
for step in "$@"; do run_step "$step"; done
