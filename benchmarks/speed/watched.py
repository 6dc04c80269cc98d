"""`ifr`, followed by a line of JSON: how many programs it compiled, and for how long any episode was adapting."""

import json
import sys
import time
from typing import Any

import jax

from ifr_jax.cli.main import main
from ifr_jax.evaluation.batching import Program


def covered(spans: list[tuple[float, float]]) -> float:
    """Returns the length of the union of intervals."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def watch() -> int:
    events, spans, run = [], [], Program.run

    def timed_run(*arguments: Any) -> Any:
        start, logits = time.perf_counter(), run(*arguments)
        spans.append((start, time.perf_counter()))
        return logits

    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    Program.run = timed_run  # type: ignore[assignment]
    status = main(sys.argv[1:])
    asked, found = (events.count(f"/jax/compilation_cache/{e}") for e in ("compile_requests_use_cache", "cache_hits"))
    print(json.dumps({"compiled": asked - found, "found": found, "adapting": covered(spans)}))
    return status


if __name__ == "__main__":
    sys.exit(watch())
