"""Opens the classifiers that releases 0.1.0 and 0.2.0 pickled, which name every class by its module.

`Finder` stands last among Python's importers, and supplies the modules that are gone. Every such pickle begins with
one, `ifr_jax.classifier.estimator`. Until then nothing here runs, and nothing of the library is touched.

After moving or renaming something that a fitted classifier holds, add a line to `MOVED`.
"""

import importlib
import importlib.machinery
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ifr_jax.legacy.classifiers import WHOLE_RANGE_DECODING, signature_columns
from ifr_jax.legacy.results import with_attention

State = dict[str, Any]

MOVED = {
    # Modules that are gone, and where their contents are now.
    "backbones.joint_preprocessing": "backbones.preprocessing",
    "backbones.layers": "backbones.models.layers",
    "backbones.models.encoder": "backbones.models.layers",
    "backbones.models.joint": "backbones.joint",
    "backbones.resnet": "backbones.models.resnet",
    "backbones.swin": "backbones.models.swin",
    "backbones.vit": "backbones.models.vit",
    "backbones.wrapper": "backbones.contract",
    "classifier.assessment": "classifier.report",
    "classifier.estimator": "classifier.classifier",
    "classifier.findings": "classifier.report",
    "classifier.model": "classifier.predicting",
    "core.linear": "core.adaptation",
    "core.name_scores": "core.class_names",
    "core.queries": "core.support",
    "core.readouts": "core.outputs",
    "core.representations": "core.outputs",
    "core.stages": "methods.pyramid_features",
    "methods.alpha_tim": "methods.tim",
    "methods.pyramid_groups": "methods.pyramid_features",
    "methods.pyramid_space": "methods.pyramid_features",
    "methods.representation": "methods",
    "runtime.convolutions": "runtime.kernels",
    # Single classes and functions, whether or not their module is gone.
    "backbones.vit:_Block": "backbones.models.layers:Block",
    "backbones.vit:_LayerScale": "backbones.models.layers:LayerScale",
    "classifier.model:Gallery": "legacy.pickles:Gallery",
    "core.representations:Representation": "methods:Representation",
    "data.images:Decoding": "legacy.pickles:ThreeFieldDecoding",
    "methods.fewture:_Learned": "methods.fewture:FewTUREState",
    "methods.ifr:_Learned": "methods.ifr:IFRState",
    "methods.ifr:_Reconstruction": "methods.ifr:Reconstruction",
    "methods.ifr_release:_Learned": "methods.ifr_release:IFRReleaseState",
    "methods.pyramid:Discriminant": "methods.pyramid_features:Discriminant",
    "methods.tsa:_Learned": "methods.tsa:TSAState",
}
"""From the path in a pickle to today's, both below `ifr_jax`."""


class Finder:
    """Makes a module for each that is gone, on being asked for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_gone = name.startswith("ifr_jax.") and name.removeprefix("ifr_jax.") in MOVED
        return importlib.machinery.ModuleSpec(name, self) if is_gone else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """Leaves it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        gone = module.__name__.removeprefix("ifr_jax.")
        contents = vars(_find(MOVED[gone]))
        vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})
        for path, present in MOVED.items():
            home, _, name = path.partition(":")
            if name and (home == gone or home not in MOVED):
                setattr(module if home == gone else _find(home), name, _find(present))
        for path, translate in _TRANSLATED.items():
            home, _, name = path.partition(":")
            if home == gone:
                setattr(module, name, _stand_in(getattr(module, name), translate))


def _find(path: str) -> Any:
    return pkgutil.resolve_name(f"ifr_jax.{path}" if ":" in path else f"ifr_jax.{path}:")


def _stand_in(present: type, translate: Callable[[State], State]) -> type:
    """Returns a class whose instances, on being unpickled, translate their attributes and join the present class."""

    def set_state(instance: Any, state: State) -> None:
        object.__setattr__(instance, "__class__", present)
        vars(instance).update(translate(state))

    return type(present.__name__, (present,), {"__setstate__": set_state})


class ThreeFieldDecoding:
    """Unpickles as a `Decoding`. Its third field said to read 16 bits as Pillow does, which the levels now cover."""

    def __new__(cls, levels: Any, min_side: int | None, trusts_pillow: bool) -> Any:
        return _find("data.levels:Decoding")(levels, min_side)


class Gallery(NamedTuple):
    """What a model held of its labelled images. A private one had no thumbnails."""

    thumbnails: Any
    vectors: Any
    labels: Any


def _classifier(state: State) -> State:
    """Release 0.1.0 pooled by the mean, and read no class names. Both kept `classes_`, which a user could assign."""
    method, _ = _method(state["method"])
    if "classes_" in state and (labels := state.pop("classes_").tolist()) != list(state["model_"].labels):
        saved = _find("classifier.saving:Saved")(
            state["model_"], state["report_"], _find("classifier:Settings")(*[None] * 6)
        )
        state["model_"], state["report_"], _ = _find("classifier.editing:renamed")(saved, labels)
    return {"pooling": "mean", "names": False, "normal": None, "false_alarms": 0.05} | state | {"method": method}


def _model(state: State) -> State:
    """Release 0.1.0 kept none of the support's features, held a user's module as it was, and had labels in an array."""
    if "classes" in state:
        state |= {
            "backbone": _find("backbones.contract:wrap")(state["backbone"]),
            "labels": tuple(state.pop("classes").tolist()),
            "decoding": _find("data.levels:Decoding").restore(WHOLE_RANGE_DECODING),
            "num_support": len(state["gallery"].labels),
        }
    method, revision = _method(state["method"])
    if revision == 1 and isinstance(learned := state["state"].learned, _find("methods.pyramid_features:Discriminant")):
        offsets = 0 * learned.directions[0][0]  # Pyramid's first recipe added nothing to its scores.
        state["state"] = state["state"].replace(learned=learned._replace(offsets=offsets))
    return _with_examples(state) | {"method": method, "revision": revision}


def _with_examples(state: State) -> State:
    """Both releases had a gallery in place of the table of examples."""
    gallery, paths, copies = state.pop("gallery"), state.pop("paths", None), state.get("copies")
    columns = {name: column for name, column in gallery._asdict().items() if column is not None}
    columns |= signature_columns(gallery.thumbnails, copies)
    examples = _find("classifier.examples:from_arrays")(columns, state["labels"], paths)
    copies = _find("classifier.examples:copies_among")(examples) if copies is None else copies
    return state | {"examples": examples, "vectors": gallery.vectors, "copies": copies}


def _method(method: Any) -> tuple[Any, int]:
    """Returns a method or its name with today's settings, and its revision. Only these methods' settings changed."""
    for name in ("Pyramid", "IFRRelease", "FewTURE", "PTMAP", "PADDLE"):
        if isinstance(method, _find(f"methods:{name}")):
            fields = with_attention({"method": "ifr_release" if name == "IFRRelease" else name, **vars(method)})
            _, revision = fields.pop("method"), fields.pop("revision")
            return type(method)(**fields), revision
    return method, 1


def _network(state: State) -> State:
    """Release 0.1.0 kept a network's facts as separate attributes, and pooled by the mean."""
    facts = {name: state.pop(name) for name in ("preprocessing", "saw_imagenet", "temperature") if name in state}
    return state | {"facts": _find("backbones:Facts")(**facts, pooling="mean")}


def _resnet_block(state: State) -> State:
    """Release 0.1.0 had Flax's own convolutions, which hold the same attributes as today's."""
    for convolution in (state["conv1"], state["conv2"]):
        object.__setattr__(convolution, "__class__", _find("runtime.kernels:WindowConv"))
    return state


def _mlp(state: State) -> State:
    """Release 0.1.0 had one kind of MLP."""
    return {"activation": "gelu", "gated": False} | state


_TRANSLATED: dict[str, Callable[[State], State]] = {
    "backbones.layers:MLP": _mlp,
    "backbones.resnet:ResNet18": _network,
    "backbones.resnet:_Block": _resnet_block,
    "backbones.swin:Swin": _network,
    "backbones.vit:ViT": _network,
    "classifier.estimator:Classifier": _classifier,
    "classifier.model:Model": _model,
}
"""For classes of modules that are gone: from the attributes in a pickle to today's."""
