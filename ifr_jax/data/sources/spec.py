"""Meta-Dataset's `dataset_spec.json`, in its three kinds: flat, alphabets, and ImageNet's graph."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ifr_jax.data.dataset import spans
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location

_SPLITS = ("TRAIN", "VALID", "TEST")


class Spec(NamedTuple):
    """One split of a specification. Classes are in the order of their ids; see `Dataset` for the rest."""

    name: str
    class_sizes: Mapping[str, int]
    class_files: Sequence[str]
    groups: Mapping[str, range]
    nodes: Mapping[str, Sequence[int]]


def read_spec(path: Location, split: str) -> Spec:
    """Reads the split `train`, `valid` or `test`. The file's `path` entry is where it was made, and is ignored."""
    try:
        spec = _parse(json.loads(files.read(path)), split.upper())
    except OSError as error:
        raise InputError(f"Cannot read {path} ({files.cause(error)}); check that it is there and readable.") from error
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use {path} ({cause}); restore the file that Meta-Dataset wrote.") from error
    if not spec.class_sizes:
        raise InputError(f"Dataset {spec.name} has no {split} classes in {path}; choose another split or dataset.")
    return spec


def _parse(spec: dict[str, Any], split: str) -> Spec:
    kind, names, counts = spec["__class__"], spec["class_names"], spec["images_per_class"]
    ids: Sequence[int]
    groups: Mapping[str, range] = {}
    nodes: Mapping[str, Sequence[int]] = {}
    if kind == "DatasetSpecification":
        ids = _ids_of(split, spec["classes_per_split"])
    elif kind == "BiLevelDatasetSpecification":
        ids, groups = _alphabets(spec, split)
    elif kind == "HierarchicalDatasetSpecification":
        leaves, nodes = _graph(spec["split_subgraphs"][split])
        id_of = {name: int(class_id) for class_id, name in names.items()}
        ids, counts = [id_of[leaf] for leaf in leaves], {str(id_of[leaf]): counts[split][leaf] for leaf in leaves}
    else:
        raise ValueError(f"its __class__, {kind!r}, is none of the three known")

    if spec["file_pattern"].count("{}") != 1:
        raise ValueError("its file_pattern does not give one file for each class")
    if not all(isinstance(counts[str(i)], int) and counts[str(i)] >= 0 for i in ids):
        raise ValueError("its images_per_class does not give one count for each class")
    labels = [names[str(i)] for i in ids]
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({i})" for label, i in zip(labels, ids, strict=True)]
    sizes = {label: counts[str(i)] for label, i in zip(labels, ids, strict=True)}
    return Spec(str(spec["name"]), sizes, [spec["file_pattern"].replace("{}", str(i)) for i in ids], groups, nodes)


def _ids_of(split: str, counts: Mapping[str, int]) -> range:
    """Ids run through the training split, then validation, then test."""
    return spans({name: counts[name] for name in _SPLITS})[split]


def _alphabets(spec: dict[str, Any], split: str) -> tuple[range, dict[str, range]]:
    alphabets, sizes = _ids_of(split, spec["superclasses_per_split"]), spec["classes_per_superclass"]
    starts = [0, *itertools.accumulate(sizes[str(alphabet)] for alphabet in range(alphabets.stop))]
    groups = spans({spec["superclass_names"][str(alphabet)]: sizes[str(alphabet)] for alphabet in alphabets})
    return range(starts[alphabets.start], starts[alphabets.stop]), groups


def _graph(nodes: list[dict[str, Any]]) -> tuple[list[str], dict[str, list[int]]]:
    """Returns the leaves, and the numbers of those under each other node, all in order of WordNet id."""
    children = dict(sorted((node["wn_id"], node["children_ids"]) for node in nodes))
    leaves = [node for node in children if not children[node]]

    @functools.cache
    def under(node: str) -> frozenset[int]:  # A set, since a leaf may be reached by several paths.
        return frozenset().union(*map(under, children[node])) if children[node] else frozenset([leaves.index(node)])

    return leaves, {node: sorted(under(node)) for node in children if children[node]}
