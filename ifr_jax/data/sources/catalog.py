"""From the name of a TFDS dataset to its folder, which is prepared if it is not there."""

import contextlib
import fnmatch
import json
import logging
import os
import re
import sys
from importlib.util import find_spec

from ifr_jax.data.sources.prepared import INFO
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files
from ifr_jax.storage.paths import AnyPath, as_path, for_epath

# TFDS's NAMESPACE:NAME is left out on purpose: resolving it would query an index in Google's bucket.
_NAME = re.compile(r"(?P<dataset>\w+)(/(?P<config>[\w.+-]+))?(:(?P<version>[0-9*]+\.[0-9*]+\.[0-9*]+))?")

_log = logging.getLogger(__name__)


def find(name: str) -> AnyPath:
    """Takes `DATASET[/CONFIG][:VERSION]`, and returns the newest version that matches in `$TFDS_DATA_DIR`."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"tfds:{name} is not a dataset's name; write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.")
    root = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    try:
        folder = _newest(as_path(root) / match["dataset"], match["config"], match["version"] or "*")
    except OSError as error:
        raise InputError(f"Cannot look in {root} ({files.cause(error)}); check TFDS_DATA_DIR.") from error
    return folder or _prepare(name, as_path(root))


def _newest(folder: AnyPath, config: str | None, pattern: str) -> AnyPath | None:
    if config is None and files.is_file(defaults := folder / ".config" / "metadata.json"):
        with contextlib.suppress(ValueError, KeyError):
            config = json.loads(files.read(defaults))["default_config_name"]
    folder = folder / config if config else folder
    try:
        names = fnmatch.filter(files.list_names(folder), pattern)
    except FileNotFoundError:
        return None
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name) and files.is_file(folder / name / INFO)]
    return folder / max(versions, key=lambda name: [*map(int, name.split("."))]) if versions else None


def _prepare(name: str, root: AnyPath) -> AnyPath:
    if find_spec("tensorflow") is None:
        raise InputError(
            f"tfds:{name} is not prepared in {root}; set TFDS_DATA_DIR to a folder where it is, or run "
            "`pip install 'ifr_jax[tensorflow]'`, with which it is downloaded and prepared."
        )
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import naming, registered
    from tensorflow_datasets.core.utils import gcs_utils

    with contextlib.suppress(RuntimeError):  # Raised if the caller already runs TensorFlow on them.
        tf.config.set_visible_devices([], "GPU")
    dataset, options = naming.parse_builder_name_kwargs(name)
    try:
        # `tfds.builder` would list the community's datasets, from Google's bucket, for a name it does not know.
        builder_class = registered.imported_builder_cls(dataset.name)
    except registered.DatasetNotFoundError as error:
        raise InputError(
            f"tfds:{name} is neither in {root} nor in TFDS's catalogue; check its name, and TFDS_DATA_DIR."
        ) from error

    gcs_utils._is_gcs_disabled = True  # No public switch keeps a builder from asking that bucket for its metadata.
    _log.info("Preparing tfds:%s in %s, once.", name, root)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder = builder_class(data_dir=for_epath(root), file_format="tfrecord", **options)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # Each builder fails in ways of its own: the network, a checksum, a missing package.
        raise InputError(
            f"Cannot prepare tfds:{name} ({first_line(error)}); check its name or, if it cannot be downloaded, "
            f"put its archives in {root}/downloads/manual."
        ) from error
    return as_path(builder.data_dir)
