"""What the folder of a prepared TFDS dataset says about itself.

TFDS's builders are not used for this: they read through `epath.Path`, which imports TensorFlow for a URI.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from ifr_jax.data.sources.shards import FORMATS, Shard
from ifr_jax.errors import InputError, check_choice, first_line
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path

INFO, FEATURES = "dataset_info.json", "features.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class PreparedDataset:
    """A dataset's `folder`, its `name` (with its config's, if it has one), and its `splits` by name."""

    def __init__(self, folder: Location) -> None:
        from tensorflow_datasets.core.features.feature import FeatureConnector

        self.folder = as_path(folder)
        with self._explain_failure(INFO):
            self._info = json.loads(files.read(self.folder / INFO))
            self.name = "/".join(filter(None, (self._info["name"], self._info.get("configName"))))
            self.splits = {split["name"]: split for split in self._info["splits"]}
        with self._explain_failure(FEATURES):
            self._features = dict(FeatureConnector.from_json(json.loads(files.read(self.folder / FEATURES))).items())

    def __str__(self) -> str:
        return f"TFDS dataset {self.name}:{self._info.get('version')}"

    def error(self, path: Location, cause: str) -> InputError:
        return InputError(f"Cannot read {path} ({cause}); copy it again, or delete {self.folder} and prepare it anew.")

    def feature(self, name: str, kind: str) -> str:
        """Returns this name if a feature of this kind has it, and else that of the only feature of the kind."""
        found = [key for key, feature in self._features.items() if type(feature).__name__ == kind]
        if name not in found and len(found) != 1:
            raise InputError(
                f"{self} has the features {', '.join(self._features)}; give a dataset with one {kind} feature, "
                f"or with one named {name}."
            )
        return name if name in found else found[0]

    def label_names(self, key: str) -> list[str]:
        """Returns the names of a class label, or its numbers if it has none."""
        name = key.replace("/", "." if key in self._features else "-") + ".labels.txt"  # Else it is a nested feature.
        with self._explain_failure(name):
            if files.is_file(self.folder / name):
                return [line.strip() for line in files.read(self.folder / name).decode().split("\n") if line.strip()]
            return [str(label) for label in range(self._features[key].num_classes)]

    def shards(self, split: str, cache_dir: Path | None) -> dict[Shard, int]:
        """Returns a split's files, with the number of records that each should hold."""
        check_choice(f"split of {self}:", split, self.splits)
        file_format = self._info.get("fileFormat", "tfrecord")
        check_choice(f"file format of {self}:", file_format, FORMATS)
        with self._explain_failure(INFO):
            found = files.list_files(self.folder)
            counts = [int(n) for n in self.splits[split].get("shardLengths", [])]
            template = self.splits[split].get("filepathTemplate", _TEMPLATE)
            fields = {"DATASET": self._info["name"], "SPLIT": split, "FILEFORMAT": file_format}
            fields["NUM_SHARDS"] = total = f"{len(counts):05}"
            names = [
                template.format(**fields, SHARD_INDEX=f"{index:05}", SHARD_X_OF_Y=f"{index:05}-of-{total}")
                for index in range(len(counts))
            ]
        if missing := [name for name in names if name not in found]:
            raise self.error(self.folder / missing[0], "it is missing")
        if not names:
            raise InputError(f"Split {split} of {self} is empty; choose from: {', '.join(self.splits)}.")
        return {FORMATS[file_format](found[name], cache_dir): count for name, count in zip(names, counts, strict=True)}

    @contextlib.contextmanager
    def _explain_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(self.folder / name, files.cause(error)) from error
        except (ValueError, LookupError, TypeError, AttributeError, ImportError) as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else first_line(error)
            raise self.error(self.folder / name, cause) from error
