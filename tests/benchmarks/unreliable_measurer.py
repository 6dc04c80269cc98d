"""A measurer whose rows end as their subjects say. It imports little, so that its workers start quickly."""

import os
import time

from benchmarks.accelerator.report import FAILED, PASSED, Row


class UnreliableMeasurer:
    def describe(self):
        return {}

    def rows(self, cases, last_start):
        for case in cases:
            if case.subject == "crashes":
                os._exit(9)
            if case.subject == "hangs":
                time.sleep(600)
            yield Row(case, FAILED if case.subject == "fails" else PASSED, {"worker": os.getpid()})
