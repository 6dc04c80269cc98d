"""From a config's name and `--config.KEY=VALUE` flags to nested settings, and from those to typed values."""

import contextlib
import importlib
import os
import re
import runpy
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from ifr_jax.errors import InputError, check_choice, first_line
from ifr_jax.fields import field_type, main_type, settings_of
from ifr_jax.storage.files import local_path

_PREFIX = "--config."
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a comma-separated list",
    dict: "a section with keys of its own",
}


def load_config(name: str, flags: Sequence[str], default: str = "default") -> dict[str, dict[str, Any]]:
    """Returns the settings of each run of a config's sweep, by name; or of its only run, under "".

    Later layers win: the default config, the named one's bases, the named one, the run's section, the flags. A
    flag's value stays text; `evaluation_arguments` checks keys and converts values, whatever their origin.
    """
    changes: dict[str, Any] = {}
    for key, text in _assignments(flags):
        change: Any = text
        for part in reversed(key.split(".")):
            change = {part: change}
        changes = _overlay(changes, change)

    settings = _overlay(_run(_find(default)), _with_bases(_find(name), ()))
    settings = _overlay(settings, {key: changes.pop(key) for key in ("sweep", "runs") if key in changes})
    sweep, chosen = convert(dict, "sweep", settings.pop("sweep")), convert(tuple, "runs", settings.pop("runs"))
    if chosen and not sweep:
        raise InputError(f"Config {name} has no sweep to choose runs from; leave out the key runs.")
    runs = {}
    for run in chosen or sweep:
        check_choice("run", run, sweep)
        if not re.fullmatch(r"\w[\w-]*", run):
            raise InputError(f"Run {run!r} names a folder; use only letters, digits, _ and -.")
        runs[run] = _overlay(_overlay(settings, convert(dict, f"sweep.{run}", sweep[run])), changes)
    return runs or {"": _overlay(settings, changes)}


def _with_bases(path: Path, including: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in including:
        raise InputError(f"Config {path} is its own base; remove the loop.")
    own, settings = _run(path), dict[str, Any]()
    for base in convert(tuple, "base", own.pop("base", "")):
        found = _find(str(path.parent / base) if base.endswith(".py") else base)
        settings = _overlay(settings, _with_bases(found, (*including, path.resolve())))
    return _overlay(settings, own)


def _find(name: str) -> Path:
    # A wheel has the configs inside the package; a checkout, which may shadow it, has them alongside.
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.with_name("configs")
    shipped = {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
    if name in shipped:
        return shipped[name]
    path = local_path(name)
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"Config file {name} does not exist; check the path, or use one of: {', '.join(shipped)}.")
        check_choice("config", name, shipped)
    return path


def _run(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        from ifr_jax.training.checkpoints import read_evaluation_config  # Orbax is slow to import.

        return read_evaluation_config(path)
    try:
        with importing_beside(path):
            get_config = runpy.run_path(str(path)).get("get_config")
            config = None if get_config is None else get_config()
    except Exception as error:  # The file is the user's own code.
        raise InputError(f"Config {path} failed with {type(error).__name__}: {first_line(error)}.") from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"Config {path} must define get_config(), returning an ml_collections.ConfigDict.")
    return config.to_dict()


def _assignments(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    remaining = iter(flags)
    for flag in remaining:
        if not flag.startswith(_PREFIX):
            raise InputError(f"Unknown argument {flag!r}; settings are written --config.KEY=VALUE.")
        key, equals, text = flag.removeprefix(_PREFIX).partition("=")
        if not equals and (text := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} has no value; write {flag}=VALUE.")
        yield key, text


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _overlay(base[key], value) if both_nested else value
    return merged


def convert(annotation: Any, key: str, value: Any) -> Any:
    """Converts a flag's text, or checks a config file's value. Of a union, the first type counts, and None."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return None if value is None and types.NoneType in arguments else convert(main_type(annotation), key, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is tuple and isinstance(value, str | list | tuple | range):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return tuple(convert(arguments[0] if arguments else str, key, item) for item in items if item != "")
    if type(value) is kind or not (kind in _EXPECTED or isinstance(value, str)):
        return value
    if kind in (bool, int, float):
        with contextlib.suppress(pydantic.ValidationError):
            return pydantic.TypeAdapter(kind).validate_strings(str(value))
    raise InputError(f"Config key {key} must be {_EXPECTED.get(kind, 'set in a config file')}, not {value!r}.")


def convert_section(original: Any, key: str, section: Any) -> dict[str, Any]:
    """Returns a section's values, each as the type of the dataclass's field that it sets."""
    current, prefix = settings_of(original), f"{key}." if key else ""
    values = {}
    for name, value in convert(dict, key, section).items():
        if not current:
            raise InputError(f"Unknown config key '{key}.{name}'; this section has no settings.")
        check_choice("config key", prefix + name, [prefix + field for field in current])
        annotation = _usable(field_type(type(original), name), current[name])
        values[name] = value if value is current[name] else convert(annotation, prefix + name, value)
    return values


def _usable(annotation: Any, example: Any) -> Any:
    """Returns the annotation; or, where a user's class has one that says too little, the type of the field's value."""
    kind = main_type(annotation)
    if kind in (bool, int, float, str) or typing.get_origin(kind) is tuple:
        return annotation
    if isinstance(example, tuple) and example:
        return types.GenericAlias(tuple, (type(example[0]), ...))
    return type(example)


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
