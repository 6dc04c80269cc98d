"""One training loop, and one file for each objective."""
