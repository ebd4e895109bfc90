"""Times our layers and their peers in turns, and checks the speed targets.

Writes results.md, results.json and speed.png to --output. Run it with nothing else going on.
"""

import argparse
import os
from pathlib import Path

# Each library reads its variable once, as it loads. ONNX Runtime has none, and sits out.
AVX2_ONLY = {
    "FAKELOWP_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="hold us and the peers to AVX2")
    parser.add_argument("--quick", action="store_true", help="a few shapes, and no whole models")
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="time only matching contestants"
    )
    parser.add_argument("--seed", type=int, help="of the random shapes; default: a new one")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ.update(AVX2_ONLY)

    from benchmark.run import run_benchmark

    run_benchmark(**vars(arguments))


if __name__ == "__main__":
    main()
