"""`ifr`, followed by a line of JSON: how many programs it compiled, and for how long any episode was adapting."""

import json
import sys

import jax

from benchmarks.watching import calls_in_flight, covered
from ifr_jax.cli.main import main


def watch() -> int:
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with calls_in_flight() as spans:
        status = main(sys.argv[1:])
    asked, found = (events.count(f"/jax/compilation_cache/{e}") for e in ("compile_requests_use_cache", "cache_hits"))
    print(json.dumps({"compiled": asked - found, "found": found, "adapting": covered(spans)}))
    return status


if __name__ == "__main__":
    sys.exit(watch())
