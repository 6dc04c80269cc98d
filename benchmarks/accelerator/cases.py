"""The rows of the benchmark, in the order in which they get its time."""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

PARITY, IMAGES, EPISODES = "parity", "images", "episodes"
PASSED, MISMATCHED, FAILED, SKIPPED = "ok", "mismatch", "failed", "skipped"

BACKBONES = ("resnet18", "vit", "swin")
WITH_RIVAL = ("ncc", "url", "ifr", "pyramid", "copa", "fewture", "ifr_dense", "ifr_release", "tsa")
WITHOUT_RIVAL = (
    *("simpleshot", "probe", "mahalanobis", "bd_cspn", "laplacian_shot", "tim", "alpha_tim", "pt_map", "paddle"),
    *("pyramid_pool", "dipa", "finetune", "copa_tsa"),
)
"""These run only at full precision, and are checked against our own answers on the host's CPU."""

METHODS = (*WITH_RIVAL, *WITHOUT_RIVAL)
PRECISIONS = ("highest", "mixed", "bfloat16", "tf32")

SLOWEST = ("tsa", "dipa", "finetune", "copa_tsa")  # To compile and to run, by far.

_UNTIMED_ON_CPU = {PARITY: (), IMAGES: ("tf32",), EPISODES: ("tf32", "mixed")}

Figures: TypeAlias = dict[str, Any]


class Case(NamedTuple):
    """One row to measure: a backbone or a method, at one precision, for one of the three tables."""

    table: str
    subject: str
    precision: str


class Row(NamedTuple):
    """How a case ended. One that failed has the figures that were measured before it did."""

    case: Case
    status: str
    figures: Figures
    reason: str = ""


def plan(subjects: Collection[str], precisions: Collection[str], *, is_cpu: bool) -> dict[str, list[Case]]:
    """Returns each table's cases. A CPU checks every precision, but times only those that change its work."""

    def cases(table: str, candidates: tuple[str, ...]) -> list[Case]:
        every = [Case(table, subject, precision) for precision in PRECISIONS for subject in candidates]
        chosen = [case for case in every if case.subject in subjects and case.precision in precisions]
        possible = [case for case in chosen if case.subject in BACKBONES or case.precision != "bfloat16"]
        possible = [case for case in possible if case.subject not in WITHOUT_RIVAL or case.precision == "highest"]
        useful = [case for case in possible if not (is_cpu and case.precision in _UNTIMED_ON_CPU[table])]
        return sorted(useful, key=_can_wait)

    candidates = {PARITY: (*BACKBONES, *METHODS), IMAGES: BACKBONES, EPISODES: METHODS}
    return {table: found for table in candidates if (found := cases(table, candidates[table]))}


def _can_wait(case: Case) -> bool:
    return case.subject in SLOWEST and (case.precision != "highest" or case.subject in WITHOUT_RIVAL)
