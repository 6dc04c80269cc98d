"""Imports a user's own Python files."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ifr_jax.errors import InputError, first_line


@contextlib.contextmanager
def importing_beside(path: Path) -> Iterator[None]:
    """Lets `import` find the modules in a file's folder, as it would if the file were run as a script."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


def import_file(path: Path) -> None:
    """Imports a file under its own name, so that what it defines registers itself."""
    if not (path.is_file() and path.suffix == ".py" and "." not in path.stem):
        raise InputError(f"Cannot import {path}; give the path of a file NAME.py.")
    try:
        with importing_beside(path):
            module = importlib.import_module(path.resolve().stem)
    except Exception as error:  # The file is the user's own code.
        raise InputError(f"Importing {path} failed with {type(error).__name__}: {first_line(error)}.") from error
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise InputError(f"Another module is already called {module.__name__}; rename {path}.")
