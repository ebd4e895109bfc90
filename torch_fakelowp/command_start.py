"""Keeps tracebacks out of the command's first seconds, while the package imports torch.

Python imports the package before any code of the command, so the package imports this first. In a
program other than the command it does nothing.
"""

import os
import signal
import sys
from pathlib import Path


def _is_the_command() -> bool:
    # While `python -m` imports a package, argv has "-m" in place of the package's name.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __package__
    return bool(sys.argv) and Path(sys.argv[0]).name == "fakelowp"


def _stop(*_: object) -> None:
    """There is nothing to clean up yet, and an exception inside torch's import can abort it."""
    os.write(2, b"fakelowp: stopped\n")
    os._exit(130)


def _report(kind: type[BaseException], error: BaseException, _: object) -> None:
    print(f"fakelowp: {kind.__name__}:", *str(error).split(), file=sys.stderr)


if _is_the_command():
    sys.excepthook = _report
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop)
