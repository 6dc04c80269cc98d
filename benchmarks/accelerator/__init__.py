"""Parity and speed beside PyTorch, on whatever device JAX finds: `python -m benchmarks.accelerator`.

The command's own process only keeps time and prints. It imports neither JAX nor PyTorch, and has a worker process
measure the rows, so that it can stop one that overruns and outlive one that crashes.
"""
