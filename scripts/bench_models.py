"""Times optimized models against OpenVINO, ONNX Runtime and llama.cpp, and checks the targets.

It installs the first two into this environment, and builds the third. It writes results.md,
results.json and models.png to --output. Run it with nothing else going on.
"""

import argparse
import os
from pathlib import Path

from model_benchmark.installing import install_peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        metavar="REGEX",
        default="",
        help='time only matching models, such as "135M|BERT"',
    )
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each figure")
    parser.add_argument("--output", type=Path, default=Path("build/bench_models"))
    arguments = parser.parse_args()
    os.environ.update(NNCF_CI="1", CI="true")  # these turn off NNCF's and OpenVINO's telemetry
    install_peers()

    from model_benchmark.run import run_benchmark

    run_benchmark(**vars(arguments))


if __name__ == "__main__":
    main()
