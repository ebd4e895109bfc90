"""Optimizes, compares and reloads a tiny random model of each transformers architecture.

An optimized model is then run in every way that must not change a bit, and as a program. If it
generates, our loop has to give the tokens of transformers'.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from architectures.bits import PLAINEST, on_the_plainest_cpu
from architectures.checks import Result, check
from architectures.tiny_models import architectures, tiny_model

import torch_fakelowp as flp

# For one attempt to build and run the float model. Some default configs are enormous.
MOST_SECONDS, MOST_BYTES = 60, 7 << 30
# Only these can change the formula that a model's code follows; docs/exactness.md has the formulas.
CHANGING_THE_FORMULA = {"cache", "left padding", "right padding"}


def _give_up(*_: object) -> None:
    raise KeyboardInterrupt  # the attempts catch every ordinary exception


def _prepare_process() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def run(verb: str, folder: Path, architecture: str) -> tuple[str, Result | str | None]:
    """The architecture, with its result or its failure. ``None`` if it was not built."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(MOST_SECONDS)
    try:
        tiny = tiny_model(architecture)
    except KeyboardInterrupt:
        tiny = None
    signal.alarm(0)
    if tiny is None:
        return architecture, None
    try:
        return architecture, check(tiny, getattr(flp, verb), folder / architecture)
    except Exception:
        return architecture, traceback.format_exc(-4)


def _workers() -> Pool:
    """Each architecture gets a new process, which inherits the slow imports.

    It imports our package for itself, which would keep to one thread after a fork.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.modeling_auto",
            "torch._dynamo",
            "accelerate",
        ]
    )
    return context.Pool(os.cpu_count(), _prepare_process, maxtasksperchild=1)


def _plainest_process() -> Pool:
    """The libraries read their environment when they are loaded, so it cannot be a fork."""
    with patch.dict(os.environ, PLAINEST):
        return multiprocessing.get_context("spawn").Pool(1, _prepare_process)


def _exactness(places: dict[str, str | None], inexact: list[str]) -> tuple[str, str]:
    """The verdict, and the details."""
    moved = {way: place for way, place in places.items() if place}
    details = "; ".join(f"{way} moves {place}" for way, place in moved.items())
    if inexact:
        return "with inexact operators", f"{', '.join(inexact)}; {details or 'no bit moved'}"
    if not moved:
        return "exact", ", ".join(places)
    return (
        "INEXACT" if moved.keys() - CHANGING_THE_FORMULA else "with a formula that varies",
        details,
    )


def _totals(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def _verdict(name: str, result: Result | str | None) -> tuple[str, str]:
    if not isinstance(result, Result):
        return ("FAILED", f"{name}\n{result}") if result else ("not built", name)
    figures = f"{result.converted_share:.0%} converted, error {result.error:.2%}"
    return result.remark or "passed", f"{name}: {figures}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as bert; default: all")
    parser.add_argument("--verb", choices=["optimize", "convert"], default="optimize")
    arguments = parser.parse_args()
    verdicts, exactness, programs, loops = (Counter[str]() for _ in range(4))
    with (
        tempfile.TemporaryDirectory() as folder,
        _workers() as pool,
        _plainest_process() as plainest,
    ):
        run_one = partial(run, arguments.verb, Path(folder))
        for name, result in pool.imap_unordered(run_one, arguments.names or architectures()):
            verdict, line = _verdict(name, result)
            verdicts[verdict] += 1
            if isinstance(result, Result) and result.moved_bits:
                moved = plainest.apply(on_the_plainest_cpu, [Path(folder, name)])
                kind, details = _exactness(
                    result.moved_bits | {"the plainest CPU": moved}, result.inexact
                )
                exactness[kind] += 1
                line += f", {kind} ({details})"
            if isinstance(result, Result) and (report := result.program):
                programs["as one program" if report.is_one_program() else "as Python"] += 1
                line += f", {report.why_python or f'{report.compared} calls as a program'}"
                line += f", {report.python_calls} Python calls"
                line += ", quantized cache" * report.has_quantized_cache
            if isinstance(result, Result) and result.generation:
                loops[result.generation] += 1
                line += f", {result.generation}"
            Path(folder, name).unlink(missing_ok=True)
            print(f"{verdict}: {line}", flush=True)
        for each in (pool, plainest):
            each.close()
            each.join()
    print(*filter(None, map(_totals, (verdicts, exactness, programs, loops))), sep="\n")
    return 1 if verdicts["FAILED"] or exactness["INEXACT"] else 0


if __name__ == "__main__":
    sys.exit(main())
