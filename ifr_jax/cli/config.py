"""From a config's name and `--config.KEY=VALUE` flags to nested settings."""

import re
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ifr_jax.cli.user_code import importing_beside
from ifr_jax.cli.values import convert
from ifr_jax.errors import InputError, check_choice, first_line
from ifr_jax.storage.paths import local_path
from ifr_jax.training.evaluation_config import read_evaluation_config

_PREFIX = "--config."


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
