"""Measurements of speed and accuracy. Not part of the installed package."""

import argparse
import sys
from collections.abc import Callable


def run_one_of(*commands: Callable[[argparse.ArgumentParser], None]) -> None:
    """Calls the function that the first argument names, with a parser to which it adds its own flags."""
    by_name = {command.__name__: command for command in commands}
    name = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if name not in by_name:
        sys.exit("\n".join(["Name one of these:", *(f"  {name}: {one.__doc__}" for name, one in by_name.items())]))
    by_name[name](argparse.ArgumentParser(name, description=by_name[name].__doc__))
