"""How work runs: devices, precision, sizes, kernels, threads, hosts and caches. Nothing here changes a result."""
