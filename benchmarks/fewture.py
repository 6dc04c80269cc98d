"""Times FewTURE's head against the PyTorch baseline, in one run on the CPU: `python -m benchmarks.fewture`."""

import argparse
import subprocess
import sys

import jax
import numpy as np
import torch
from tabulate import tabulate

from benchmarks.fewture_baseline import fit_fewture
from benchmarks.timing import Row, medians, seconds
from ifr_jax import Support
from ifr_jax.methods import FewTURE
from ifr_jax.runtime.devices import num_cores

WAYS, QUERIES, SIDE, CHANNELS = 5, 75, 14, 384


def compare(shots: int, repeats: int) -> Row:
    """Times fitting and prediction together on random tokens, and checks that both sides give the same logits."""
    rng = np.random.default_rng(0)
    maps, query = (rng.standard_normal((size, SIDE, SIDE, CHANNELS), np.float32) for size in (WAYS * shots, QUERIES))
    support, method = Support(maps, np.arange(WAYS).repeat(shots), WAYS), FewTURE(mask_across_images=True)
    tokens, query_tokens = torch.tensor(maps).view(WAYS, shots, -1, CHANNELS), torch.tensor(query).flatten(1, 2)
    logits = {}

    def theirs() -> None:
        logits["theirs"] = fit_fewture(tokens, CHANNELS**-0.5)(query_tokens).numpy()

    def ours() -> None:
        logits["ours"] = np.asarray(method.predict(method.fit(support), query))

    first = seconds(ours)
    baseline, compiled = medians(theirs, ours, repeats=repeats)
    np.testing.assert_allclose(logits["ours"], logits["theirs"], atol=1e-3)
    return Row(
        f"{WAYS}-way {shots}-shot, {QUERIES} queries, fit and predict", baseline, compiled, f"{first - compiled:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of this many")
    parser.add_argument("--no-memory", action="store_true", help="leave out the 500-image episode")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    # A child's peak starts at its parent's, so this runs before the baseline has grown.
    command = [sys.executable, "-m", "benchmarks.fewture_memory"]
    memory = "" if flags.no_memory else "\n" + subprocess.check_output(command, text=True)
    rows = [compare(shots, flags.repeats) for shots in (5, 1)]
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"{SIDE**2} tokens of {CHANNELS} channels on {num_cores()} CPU cores, {versions}\n")
    table = [(row.work, row.baseline, row.ours, row.baseline / row.ours, row.note) for row in rows]
    headers = ("Work", "Baseline (s)", "ifr_jax (s)", "Ratio", "Compilation (s)")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ",.1f", ".1f")))
    print(memory, end="")


if __name__ == "__main__":
    main()
