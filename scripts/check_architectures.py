"""Optimizes, compares and reloads a tiny random model of each transformers architecture."""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from functools import partial

import torch
import transformers
from architectures.checks import check
from architectures.tiny_models import architectures, tiny_model

import torch_fakelowp as flp

# For one attempt to build and run the float model. Some default configs are enormous.
MOST_SECONDS, MOST_BYTES = 60, 7 << 30


def _give_up(*_: object) -> None:
    raise KeyboardInterrupt  # the attempts catch every ordinary exception


def run(verb: str, architecture: str) -> tuple[str, str]:
    """The verdict, and a line about it."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(MOST_SECONDS)
    try:
        tiny = tiny_model(architecture)
    except KeyboardInterrupt:
        tiny = None
    signal.alarm(0)
    if tiny is None:
        return "not built", architecture
    name = f"{architecture} ({type(tiny.model).__name__})"
    try:
        result = check(tiny, getattr(flp, verb))
    except Exception:
        return "FAILED", f"{name}\n{traceback.format_exc(-4)}"
    figures = f"{result.converted_share:.0%} converted, error {result.error:.2%}"
    return result.remark or "passed", f"{name}: {figures}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as bert; default: all")
    parser.add_argument("--verb", choices=["optimize", "convert"], default="optimize")
    arguments = parser.parse_args()
    names, run_one = arguments.names or architectures(), partial(run, arguments.verb)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    run_one("bert")  # so that the workers inherit the slow imports
    verdicts: Counter[str] = Counter()
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=1) as pool:
        for verdict, line in pool.imap_unordered(run_one, names):
            verdicts[verdict] += 1
            print(f"{verdict}: {line}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 1 if verdicts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
