"""The `ifr` command: the only code that reads flags or a ConfigDict."""
