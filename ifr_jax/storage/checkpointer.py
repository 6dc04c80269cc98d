"""Orbax's checkpointer, for NumPy arrays, alone and quiet when it fails. It is slow to import.

When one array fails, Orbax closes its event loop while TensorStore still works on the others, and each of those then
prints a traceback that ends in "Event loop is closed". So here every array is waited for before the failure is raised.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


class _WaitingHandler(ocp.type_handlers.NumpyHandler):
    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        return [found for (found,) in await _for_each_array(super().metadata, infos)]

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
        return [array for (array,) in await _for_each_array(super().deserialize, infos, args)]

    async def _background_serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]) -> None:
        await _for_each_array(super()._background_serialize, values, infos, args)


@contextlib.contextmanager
def open_checkpointer() -> Iterator[ocp.Checkpointer]:
    """Yields a checkpointer that waits for no other process, and does not also log the errors that it raises."""

    def say_nothing(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger("absl")
    log.addFilter(say_nothing)
    try:
        with _checkpointer() as checkpointer:
            yield checkpointer
    finally:
        log.removeFilter(say_nothing)


def _checkpointer() -> ocp.Checkpointer:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(own, active_processes={own}, barrier_sync_key_prefix=f"process{own}")
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _WaitingHandler()))
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone,
        type_handler_registry=registry,
        use_compression=False,  # It would shrink weights by a fourteenth, and triple the time to write them.
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


async def _for_each_array(work: Callable[..., Awaitable[Any]], *columns: Sequence[Any]) -> list[Any]:
    """Gives each array to the work as a batch of one, all at once."""
    calls = (work(*([item] for item in row)) for row in zip(*columns, strict=True))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
