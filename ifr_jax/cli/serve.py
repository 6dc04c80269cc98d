"""`ifr serve`."""

import contextlib
import logging
import os
import re
import secrets
import signal
import time
from argparse import Namespace
from typing import Any

import ifr_jax
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.saving import weights_hash
from ifr_jax.classifier import saving
from ifr_jax.cli.messages import WAITING, say
from ifr_jax.errors import InputError, check_integer
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.runtime.progress import activity
from ifr_jax.storage.folders import check_series, is_vacant

_USUAL_PORT = 8750
_STOPS, _POLL_SECONDS = (signal.SIGINT, signal.SIGTERM), 0.1
_KEY_BYTES = 24
_KEY = re.compile(r"[\w-]{16,}", re.ASCII)


def serve(arguments: Namespace) -> None:
    try:
        import python_multipart  # noqa: F401

        from ifr_jax.server import listen, serving
        from ifr_jax.server.learner import Learner
    except ImportError as error:
        raise InputError("Serving needs FastAPI and uvicorn; run `pip install 'ifr_jax[serve]'`.") from error

    check_integer("--port", arguments.port or 0, minimum=0, maximum=65535)
    key = os.environ.get("IFR_JAX_KEY") or secrets.token_urlsafe(_KEY_BYTES)
    if not _KEY.fullmatch(key):
        raise InputError("IFR_JAX_KEY must be 16 or more letters, digits, - and _; choose another, or unset it.")
    if arguments.images is None and is_vacant(arguments.model):
        raise InputError(f"{arguments.model} holds no classifier; give --images FOLDER to make one by labelling.")
    cache_programs()
    logging.getLogger(ifr_jax.__name__).setLevel(logging.WARNING)  # Every label would bring a fit's notes.

    with contextlib.ExitStack() as stack:
        try:
            listener = listen(arguments.host, _USUAL_PORT if arguments.port is None else arguments.port)
        except InputError:
            listener = listen(arguments.host, arguments.port or 0)
        stack.enter_context(listener)
        served: Any
        if arguments.images is None:
            served = _load(arguments)
        else:
            check_series(saving.FORMAT, arguments.model)  # Before a lock is put in a folder of something else.
            backbone = arguments.backbone or "accurate"
            working = Learner.working(arguments.model, arguments.images, backbone, lambda: _load(arguments))
            served = stack.enter_context(working)
        print(stack.enter_context(serving(served, listener, key, arguments.host)), flush=True)
        say("open that address in a browser. Ctrl-C stops the server.")
        number = _wait_for_signal()
        if arguments.images is not None:
            say("saving the classifier. Ctrl-C again leaves that to the next start, which has every label.")
    if number == signal.SIGINT:
        raise KeyboardInterrupt


def _wait_for_signal() -> int:
    """Takes the first Ctrl-C or SIGTERM for itself, since the last fit and save may outlast a command's usual grace."""
    received, wakeup = list[int](), signal.set_wakeup_fd(-1)
    usual = {own: signal.signal(own, lambda number, _: received.append(number)) for own in _STOPS}
    with activity(WAITING):
        while not received:
            time.sleep(_POLL_SECONDS)
    for own, handler in usual.items():
        signal.signal(own, handler)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    return received[0]


def _load(arguments: Namespace) -> saving.Saved | None:
    """Returns any classifier in MODEL, and refuses a --backbone that is not its own."""
    if is_vacant(arguments.model):
        return None
    saved = saving.load(arguments.model)
    is_unnamed = arguments.backbone in (None, saved.settings.backbone)
    if not (is_unnamed or weights_hash(as_backbone(arguments.backbone)) == saved.model.embedder.weights_hash):
        raise InputError(f"{arguments.model} has another backbone; leave out --backbone, or choose a new folder.")
    return saved
