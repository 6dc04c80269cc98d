"""`python -m ifr_jax` is the `ifr` command."""

import sys

from ifr_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
