"""Model folders as the Hugging Face Hub keeps them: weights, beside JSON files that describe them."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ifr_jax.errors import InputError, first_line

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG, PREPROCESSOR_CONFIG = "config.json", "preprocessor_config.json"


def download(hub_id: str, check_config: Callable[[dict[str, Any]], None]) -> Path:
    """Returns a model's weights file, with the configs of the same revision beside it.

    A model that is whole in the Hub's cache needs no request.

    Args:
        hub_id: Such as `timm/resnet18.a1_in1k`.
        check_config: Is given the content of `config.json`, and may raise before any weights are fetched.
    """
    folder = _find_whole_snapshot(hub_id) or _fetch_snapshot(hub_id, [CONFIG, PREPROCESSOR_CONFIG])
    if not (folder / CONFIG).is_file():
        raise _not_supplied(hub_id, f"no {CONFIG}")
    check_config(read_json(folder / CONFIG))
    if _lacks_preprocessor_config(folder):
        raise _not_supplied(hub_id, f"no {PREPROCESSOR_CONFIG}")
    return _find_weights(folder) or _fetch_weights(hub_id, revision=folder.name)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file, or none if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def _find_whole_snapshot(hub_id: str) -> Path | None:
    """Returns the model's folder in the cache, if it holds all that loading reads."""
    from huggingface_hub import try_to_load_from_cache

    with _explain_failure(hub_id):
        config = try_to_load_from_cache(hub_id, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if _find_weights(folder) and not _lacks_preprocessor_config(folder) else None


def _find_weights(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def _lacks_preprocessor_config(folder: Path) -> bool:
    """Only a model from `transformers` needs one; timm's keep their preprocessing in `config.json`."""
    is_from_transformers = "model_type" in read_json(folder / CONFIG)
    return is_from_transformers and not (folder / PREPROCESSOR_CONFIG).is_file()


def _fetch_weights(hub_id: str, revision: str) -> Path:
    """Downloads the first format that this revision has, and no other."""
    for name in WEIGHTS:
        # The config is there already. Naming it keeps the client from warning that nothing matched.
        folder = _fetch_snapshot(hub_id, [CONFIG, name], revision)
        if (folder / name).is_file():
            return folder / name
    raise _not_supplied(hub_id, f"no {' or '.join(WEIGHTS)}")


def _fetch_snapshot(hub_id: str, names: list[str], revision: str | None = None) -> Path:
    """Downloads those of the files that exist, and returns their folder, which is named after its revision."""
    from huggingface_hub import snapshot_download

    with _explain_failure(hub_id):
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=names))


@contextlib.contextmanager
def _explain_failure(hub_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        raise _not_supplied(hub_id, first_line(error)) from error


def _not_supplied(hub_id: str, cause: str) -> InputError:
    return InputError(
        f"Backbone {hub_id!r} is not a local path, and the Hugging Face Hub did not supply it "
        f"({cause}). Check the name and the connection."
    )
