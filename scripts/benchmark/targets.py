"""The speed targets, as ratios of times over a set of points."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from .contestants import BASELINE, OURS
from .grid import Point

Row = list[str]
HEADER = ["Ours", "Against", "Target", "Mean", "Worst shape", "Met", "Ragged mean"]


@dataclass(frozen=True)
class Target:
    """The fastest rival's time over ours should reach ``mean``, and ``worst`` on every shape."""

    ours: str
    rivals: tuple[str, ...]
    mean: float | None = None
    worst: float = 0
    batches: range = range(1, 2**31)

    def ratios(self, points: list[Point]) -> list[float]:
        return [
            min(p.seconds[rival] for rival in self.rivals) / p.seconds[self.ours]
            for p in points
            if p.m in self.batches and p.seconds.keys() >= {self.ours, *self.rivals}
        ]


FBGEMM = ("FBGEMM int8",)
FROM_16 = range(16, 2**31)
TARGETS = [
    Target("int8", FBGEMM, 1.3, 0.95),
    Target("int8", (*FBGEMM, "oneDNN int8", "ORT int8"), 1.1),
    Target("int8", (*FBGEMM, "oneDNN int8")),
    Target("int8", (BASELINE,)),
    Target("sparse 1x4 80%", FBGEMM, 2),
    Target("sparse 1x4 90%", FBGEMM, 3),
    Target("sparse 1x4 80%", FBGEMM, 1.2, batches=range(1, 2)),
    Target("sparse 1x4 80%", ("QNNPACK 80%",), 6),
    Target("sparse 1x4 70%", ("int8",), 1),
    Target("sparse 8x1 70%", ("int8",), 1),
    Target("sparse 1x4 50%", ("int8",)),
    Target("sparse 8x1 50%", ("int8",)),
    Target("fp16 sums", (BASELINE,), 1 / 7, batches=FROM_16),
    Target("H100 fp16", (BASELINE,), 1 / 12, batches=FROM_16),
    Target("fp16, fp32 sums", (BASELINE,), 1),
    Target("float32", (BASELINE,), 1.15),
    Target("float32", ("MKL packed", "oneDNN packed", "ORT Gemm"), 1),
    Target("float16", ("FBGEMM fp16",), 1.1),
]


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.25 else f"1/{1 / ratio:.1f}"


def _row(
    target: Target,
    ratios_of: Callable[[list[Point]], list[float]],
    grid: list[Point],
    ragged: list[Point],
) -> Row:
    ratios, off_grid = ratios_of(grid), ratios_of(ragged)
    if not ratios:
        return []
    mean, batches = geometric_mean(ratios), target.batches
    where = (
        ""
        if len(batches) == 2**31 - 1
        else f", M {'=' if len(batches) == 1 else '>='} {batches[0]}"
    )
    goal = met = ""
    if target.mean:
        goal = times(target.mean) + (f", none under {target.worst}x" if target.worst else "")
        met = "yes" if mean >= target.mean and min(ratios) >= target.worst else "**no**"
    rivals = ("best of " if len(target.rivals) > 1 else "") + ", ".join(target.rivals)
    ragged_mean = times(geometric_mean(off_grid)) if off_grid else ""
    return [target.ours + where, rivals, goal, times(mean), times(min(ratios)), met, ragged_mean]


def _thread_gains(points: list[Point], least_m: int) -> list[float]:
    alone = {(p.m, p.k, p.n): p.seconds for p in points if p.threads == 1}
    return [
        alone[p.m, p.k, p.n][name] / seconds
        for p in points
        for name, seconds in p.seconds.items()
        if p.threads == 2 and p.m >= least_m and name in OURS
    ]


def target_rows(grid: list[Point], ragged: list[Point]) -> list[Row]:
    rows = [_row(target, target.ratios, grid, ragged) for target in TARGETS]
    large = Target("two threads", ("one thread",), 1.7, batches=range(64, 2**31))
    rows.append(_row(large, lambda points: _thread_gains(points, 64), grid, ragged))
    every = Target("two threads", ("one thread",), 1, 1)
    rows.append(_row(every, lambda points: _thread_gains(points, 1), grid, ragged))
    return [HEADER, *filter(None, rows)]
