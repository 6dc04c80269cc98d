"""Models on the Hugging Face Hub: our short names for some, their download, and the files in a model's folder."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ifr_jax.errors import InputError, first_line

SHORT_NAMES = {
    "fast": "timm/resnet18.a1_in1k",
    "accurate": "facebook/dinov2-small",
    "best": "google/siglip-base-patch16-224",
}
QUICK, ROUNDED, EXACT = ":quick", ":rounded", ":exact"
SHORT_NAMES |= {name + form: SHORT_NAMES[name] for name in ("accurate", "best") for form in (QUICK, ROUNDED, EXACT)}

MERGING = {"accurate" + QUICK: {"merging_block": 6, "kept_share": 111 / 256}}
"""Chosen on the tuning domains. Merging a block sooner costs radar images much, and keeping a quarter costs a point.
Even merging to a quarter in the tenth block, a seventh less time, costs coffee leaves 2 points at one shot."""
MIN_MERGED_SIZE = 224  # Fewer patches than at this size were not tried.

PINNED_REVISIONS = {
    SHORT_NAMES["fast"]: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    SHORT_NAMES["accurate"]: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    SHORT_NAMES["best"]: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}

WHOLE_FRAME = {"crop_fraction": 1.0, "keep_aspect_ratio": False}
"""What a short name changes in the preprocessing. DINOv2's own crop sees half of a wide photo."""

_INDEX_SUFFIX = ".index.json"
WEIGHTS = tuple(name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX_SUFFIX))
"""In order of preference. An index lists the shards of weights that were split."""

CONFIG, _MODEL_CARD = "config.json", "README.md"
PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
DESCRIPTIONS = (CONFIG, PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG, _MODEL_CARD, _ADAPTER_CONFIG)

MERGE_ADAPTER = "merge it into the base weights, as peft's merge_and_unload() does, and save those to a new folder"

_IMAGENET = re.compile(r"\bimagenet-(1|21|22)k\b|_in(1|21|22)k|\btench, Tinca tinca\b")  # The last is its first class.

CheckConfig = Callable[[dict[str, Any]], None]

_log = logging.getLogger(__name__)


class _NotSuppliedError(InputError):
    """The Hub did not give a file, and its cache does not hold it."""


def download(name: str, check_config: CheckConfig, also: Sequence[str] = ()) -> Path:
    """Returns a model's weights file, with the files that describe it beside it.

    A model that is whole in the Hub's cache needs no request.

    Args:
        name: Such as `timm/resnet18.a1_in1k`, perhaps followed by `@` and a branch, a tag or a commit.
        check_config: Is given the content of `config.json`, and may raise before any weights are fetched.
        also: More files to put beside the weights, if the model has them.
    """
    hub_id, _, revision = name.partition("@")
    if revision or hub_id not in PINNED_REVISIONS:
        return _HubModel(hub_id, revision or None).download(check_config, also)
    pinned = PINNED_REVISIONS[hub_id]
    try:
        return _HubModel(hub_id, pinned).download(check_config, also)
    except _NotSuppliedError:  # A mirror, or a cache that is used offline, may hold only the main branch.
        weights = _HubModel(hub_id, None).download(check_config, also)
    if (commit := weights.parent.name) != pinned:
        _log.warning("The Hub did not supply the tested commit of %s, %s, so %s is used.", hub_id, pinned, commit)
    return weights


def weights_in(folder: Path) -> list[Path]:
    """Returns the weights that have one of the Hub's names, the preferred first."""
    return [folder / name for name in WEIGHTS if (folder / name).is_file()]


def refuse_adapter(folder: Path) -> None:
    """Refuses a model's folder that holds an adapter, without which its weights are not the model that was trained."""
    for path in (*sorted(folder.glob("adapter_model.*")), folder / _ADAPTER_CONFIG):
        if path.is_file():
            raise InputError(f"{path} belongs to an adapter, such as LoRA, which would be ignored; {MERGE_ADAPTER}.")


def shards_of(weights: Path) -> list[Path]:
    """Returns the files that hold the tensors: those that an index lists, or else the file itself."""
    if not weights.name.endswith(_INDEX_SUFFIX):
        return [weights]
    weight_map = read_json(weights).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or any(name != Path(name).name for name in names):
        raise InputError(f"{weights} has no weight_map that lists files of its own folder; download it again.")
    return [weights.parent / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file, or none if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Returns the settings of the model's image processor, from where `transformers` looks for them."""
    nested = read_json(folder / _PROCESSOR_CONFIG).get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / PREPROCESSOR_CONFIG)


def read_licence(folder: Path) -> str | None:
    """Returns the licence in the front matter of the model card, if there is one that can be read."""
    card = _read_card(folder)
    licence = card.get("license_name") or card.get("license")  # The former is given where the latter is "other".
    if isinstance(licence, list):
        licence = ", ".join(map(str, licence))
    return str(licence) if licence else None


def states_imagenet(folder: Path) -> bool | None:
    """Returns True if the model card's datasets, timm's tag or the head's labels are ImageNet's; and else None."""
    config = read_json(folder / CONFIG)
    stated = _read_card(folder).get("datasets"), config.get("pretrained_cfg"), config.get("id2label")
    return True if _IMAGENET.search(str(stated)) else None


def _read_card(folder: Path) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    try:
        return metadata_load(folder / _MODEL_CARD) or {}
    except Exception:  # The system's, the decoder's or YAML's. A README never stops the weights from loading.
        return {}


@dataclasses.dataclass(frozen=True)
class _HubModel:
    """One revision of a model on the Hub. None stands for the main branch."""

    hub_id: str
    revision: str | None

    def download(self, check_config: CheckConfig, also: Sequence[str]) -> Path:
        """Fetches the configs first, so that an unsupported model is refused before its weights are fetched."""
        folder = self._find_whole_snapshot() or self._fetch(DESCRIPTIONS, self.revision)
        commit = folder.name
        refuse_adapter(folder)
        if not (folder / CONFIG).is_file():
            raise self._not_supplied(f"no {CONFIG}", "Download its weights file, and give the path of that.")
        check_config(read_json(folder / CONFIG))
        if not all((folder / name).is_file() for name in also):
            self._fetch(also, commit)
        return _find_whole_weights(folder) or self._fetch_weights(commit)

    def _find_whole_snapshot(self) -> Path | None:
        """Returns the model's folder in the cache, if it holds all that loading needs."""
        from huggingface_hub import try_to_load_from_cache

        with self._explaining_failure():
            config = try_to_load_from_cache(self.hub_id, CONFIG, revision=self.revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        is_from_transformers = "model_type" in read_json(folder / CONFIG)  # timm's preprocessing is in its config.
        lacks_processor = is_from_transformers and not read_image_processor(folder)
        return folder if _find_whole_weights(folder) and not lacks_processor else None

    def _fetch_weights(self, commit: str) -> Path:
        """Downloads the first format that this commit has, and no other."""
        for name in WEIGHTS:
            weights = self._fetch([name], commit) / name
            if weights.is_file():
                if missing := [shard.name for shard in shards_of(weights) if not shard.is_file()]:
                    self._fetch(missing, commit)
                return weights
        raise self._not_supplied(f"no {' or '.join(WEIGHTS)}", "Check the connection, or give a weights file's path.")

    def _fetch(self, names: Sequence[str], revision: str | None) -> Path:
        """Downloads those of the files that exist, and returns their folder, which is named after its commit."""
        from huggingface_hub import snapshot_download

        with self._explaining_failure():
            # Naming the config each time keeps the client from warning that nothing matched.
            return Path(snapshot_download(self.hub_id, revision=revision, allow_patterns=[CONFIG, *names]))

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            remedy = f"Accept its terms at https://huggingface.co/{self.hub_id}, then run `hf auth login`."
            raise self._not_supplied("it is gated", remedy) from error
        except errors.RepositoryNotFoundError as error:
            remedy = "Check the name; for a private model, run `hf auth login`."
            raise self._not_supplied("it has no public model of this name", remedy) from error
        except errors.RevisionNotFoundError as error:
            raise self._not_supplied(f"it has no revision {self.revision!r}", "Check what follows the @.") from error
        except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
            raise self._not_supplied(first_line(error), "Check the name and the connection.") from error

    def _not_supplied(self, cause: str, remedy: str) -> InputError:
        return _NotSuppliedError(
            f"Backbone {self.hub_id!r} is not a local path, and the Hugging Face Hub did not supply it "
            f"({cause}). {remedy}"
        )


def _find_whole_weights(folder: Path) -> Path | None:
    """Returns the preferred weights file in a folder of which no shard is missing."""
    return next((path for path in weights_in(folder) if all(map(Path.is_file, shards_of(path)))), None)
