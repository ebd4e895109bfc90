"""The speed targets, as ratios of times over a set of points."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from .contestants import BASELINE, OURS
from .grid import Point

Row = list[str]
HEADER = ["Ours", "Against", "Target", "Mean", "Worst shape", "Met", "Random shapes"]
MULTIPLYING, READING, ONE_THREAD = "bare multiplies", "a plain read", "one thread"

SCOPES: dict[str, Callable[[Point], bool]] = {
    "": lambda _: True,
    "M = 1": lambda p: p.m == 1,
    "M = 1, from L3": lambda p: p.m == 1 and p.source != "memory" and p.k * p.n >= 2 << 20,
    "M = 1, from memory": lambda p: p.m == 1 and p.source == "memory",
    "M >= 16": lambda p: p.m >= 16,
    "M >= 48": lambda p: p.m >= 48,
    "M >= 64": lambda p: p.m >= 64,
}


@dataclass(frozen=True)
class Target:
    """The fastest rival's time over ours should reach ``mean``, and ``worst`` on every shape."""

    ours: str
    rivals: tuple[str, ...]
    mean: float | None = None
    worst: float = 0
    scope: str = ""

    def ratios(self, points: list[Point]) -> list[float]:
        points = list(filter(SCOPES[self.scope], points))
        if self.rivals == (ONE_THREAD,):
            return _thread_gains(points)
        return [ratio for ratio in map(self._ratio, points) if ratio]

    def _ratio(self, point: Point) -> float | None:
        seconds = dict(point.seconds)
        if self.ours in point.reading:
            seconds |= {
                MULTIPLYING: point.multiplying[self.ours],
                READING: point.reading[self.ours],
            }
        if not seconds.keys() >= {self.ours, *self.rivals}:
            return None
        return min(seconds[rival] for rival in self.rivals) / seconds[self.ours]


def _thread_gains(points: list[Point]) -> list[float]:
    alone = {(p.m, p.k, p.n): p.seconds for p in points if p.threads == 1}
    return [
        alone[p.m, p.k, p.n][name] / seconds
        for p in points
        for name, seconds in p.seconds.items()
        if p.threads == 2 and name in OURS
    ]


FBGEMM = ("FBGEMM int8",)
# With every library at its best. They are set for a CPU with AVX-512 VNNI.
TARGETS = [
    Target("rotated", (*FBGEMM, "ORT int8"), 1.2, 1),
    Target("rotated", (MULTIPLYING,), 0.85, scope="M >= 48"),
    *(
        Target(name, (READING,), 0.9, scope=f"M = 1, from {source}")
        for name in ("rotated", "int8")
        for source in ("L3", "memory")
    ),
    Target("rotated", (BASELINE,)),
    Target("int4", ("rotated",), 0.9, scope="M >= 64"),
    Target("int4", ("rotated",), 1.8, scope="M = 1, from memory"),
    Target("int8", FBGEMM, 1),
    Target("int8", (*FBGEMM, "oneDNN int8", "ORT int8")),
    Target("int8", (BASELINE,)),
    Target("sparse 1x4 80%", FBGEMM, 2, 1.2),
    Target("sparse 1x4 90%", FBGEMM, 3),
    Target("sparse 1x4 80%", ("QNNPACK 80%",), 6),
    Target("sparse 1x4 70%", ("int8",), 1),
    Target("sparse 8x1 70%", ("int8",), 1),
    Target("sparse 1x4 50%", ("int8",)),
    Target("sparse 8x1 50%", ("int8",)),
    Target("fp16 sums", (BASELINE,), 1 / 7, scope="M >= 16"),
    Target("H100 fp16", (BASELINE,), 1 / 12, scope="M >= 16"),
    Target("fp16, fp32 sums", (BASELINE,), 1),
    Target("float32", (BASELINE,), 1.15),
    Target("float32", ("MKL packed", "oneDNN packed", "ORT Gemm"), 1),
    Target("float16", ("FBGEMM fp16",), 1.1),
    Target("two threads", (ONE_THREAD,), 1.8, scope="M >= 64"),
    Target("two threads", (ONE_THREAD,), 1, 1),
]
AVX2_TARGETS = [
    Target("rotated", FBGEMM, 1),
    Target("int8", FBGEMM, 1.3, 0.95),
    Target("sparse 1x4 80%", FBGEMM, 2),
    Target("sparse 1x4 80%", FBGEMM, 1.2, scope="M = 1"),
    Target("float16", ("FBGEMM fp16",), 1.1),
]


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.25 else f"1/{1 / ratio:.1f}"


def _row(target: Target, points: list[Point]) -> Row:
    ratios = target.ratios(points)
    if not ratios:
        return []
    mean, goal, met = geometric_mean(ratios), "", ""
    if target.mean:
        goal = times(target.mean) + (f", none under {target.worst}x" if target.worst else "")
        met = "yes" if mean >= target.mean and min(ratios) >= target.worst else "**no**"
    rivals = ("best of " if len(target.rivals) > 1 else "") + ", ".join(target.rivals)
    at_random = target.ratios([point for point in points if point.source == "random"])
    random_mean = times(geometric_mean(at_random)) if at_random else ""
    ours = ", ".join(filter(None, [target.ours, target.scope]))
    return [ours, rivals, goal, times(mean), times(min(ratios)), met, random_mean]


def target_rows(targets: list[Target], points: list[Point]) -> list[Row]:
    return [HEADER, *filter(None, (_row(target, points) for target in targets))]
