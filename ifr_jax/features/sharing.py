"""Embedding by all the processes of a run: each image passes through the backbone on one, which sends it round."""

import math
from collections.abc import Iterable

import jax
import numpy as np

from ifr_jax.core.readouts import IMAGES
from ifr_jax.errors import InputError
from ifr_jax.features.columns import Column, Request
from ifr_jax.features.layout import STORED_TYPE
from ifr_jax.features.store import FeatureStore, Masks
from ifr_jax.runtime import hosts

_ROUND_BYTES = 2**27  # What a process receives at once, from all the others.
_COPIES_OF_A_ROUND = 8  # As it is packed, gathered and unpacked.


def embed_together(store: FeatureStore, requests: Iterable[Request], host_bytes: int) -> None:
    """Does what `store.embed` does. Every process must call this, each with its own requests, if any."""
    masks = store.masks(requests)
    if jax.process_count() > 1:
        lacking = {column: mask for column, mask in store.lacking(masks).items() if column.readout != IMAGES}
        share = _own_share(store, lacking)
        store.embed_masks(share)
        _send_round(store, share, lacking, min(_ROUND_BYTES, host_bytes // _COPIES_OF_A_ROUND))
    store.embed_masks(masks)


def _name(store: FeatureStore, column: Column) -> str:
    """Hosts whose backbones compile differently share nothing."""
    return f"{store.embedder.fingerprint} {store.kind(column)}"


def _own_share(store: FeatureStore, lacking: Masks) -> Masks:
    """Deals the images that any process lacks of a column to the processes that use that column."""
    lists = hosts.exchange({_name(store, column): np.packbits(mask).tobytes() for column, mask in lacking.items()})
    share = {}
    for column in lacking:
        name = _name(store, column)
        users = [process for process, own in enumerate(lists) if name in own]
        packed = np.bitwise_or.reduce([np.frombuffer(lists[process][name], np.uint8) for process in users])
        is_own = np.arange(store.num_images) % len(users) == users.index(jax.process_index())
        share[column] = is_own & np.unpackbits(packed, count=store.num_images).astype(bool)
    return share


def _send_round(store: FeatureStore, share: Masks, lacking: Masks, round_bytes: int) -> None:
    pieces = []
    for column, mask in share.items():
        images = np.flatnonzero(mask)
        num_bytes = len(images) * store.embedder.layout(column.readout).width * STORED_TYPE.itemsize
        num_pieces = min(len(images), math.ceil(num_bytes * jax.process_count() / round_bytes))
        pieces += [(column, some) for some in np.array_split(images, num_pieces)] if num_pieces else []

    by_name = {_name(store, column): column for column in lacking}
    for turn in range(max(hosts.gather(len(pieces)))):
        for name, *content in filter(None, hosts.exchange(_message(store, *pieces[turn]) if pieces[turn:] else None)):
            if name in by_name:
                _receive(store, by_name[name], lacking[by_name[name]], *content)


def _message(store: FeatureStore, column: Column, images: np.ndarray) -> list:
    rows = [row.tobytes() for row in store.rows(images, column)]
    return [_name(store, column), images.tolist(), store.hashes.of(images), rows, store.hashes.entries(images)]


def _receive(
    store: FeatureStore,
    column: Column,
    is_lacking: np.ndarray,
    images: list[int],
    hashes: list[bytes],
    rows: list[bytes],
    stamps: list[tuple[str, bytes, bytes]],
) -> None:
    entries, kind = list(stamps), store.kind(column)
    for image, content_hash, row in zip(images, hashes, rows, strict=True):
        if store.hashes.is_known[image] and store.hashes.of([image]) != [content_hash]:
            raise InputError(f"The hosts have different images of {store.name}; give every host the same ones.")
        if is_lacking[image]:
            store.hashes.set(image, content_hash)
            entries.append((kind, content_hash, row))
    store.cache.repairing(lambda: store.cache.write(entries))
