"""One optimisation step, data-parallel over every device of every host."""

import functools
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.errors import InputError
from ifr_jax.runtime.devices import BATCH_AXIS
from ifr_jax.runtime.precision import MIXED, products_in, with_mixed_convolutions
from ifr_jax.training.corpus import Corpus
from ifr_jax.training.objective import Batch, Metrics, Objective, Time
from ifr_jax.training.plan import Plan

_TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))


class State(NamedTuple):
    """All that changes from step to step. `rest` holds statistics and frozen weights."""

    parameters: Any
    rest: Any
    optimizer: Any


def copy_to_host(state: State) -> State:
    """Returns NumPy arrays that no later step can change. On a CPU, `device_get` alone gives views."""
    return jax.tree.map(np.array, jax.device_get(state))


class Stepper:
    """A step is a pure function of the state, the seed and its own number, on any number of devices.

    The compiler splits one program over the batch, so BatchNorm and the losses see all of it.

    Attributes:
        start: The first state, on the host.
        step: From (state, batch, number) to the next state and the metrics. It reuses the memory of the state that it
            is given, which must come from `replicate` or from an earlier step, and cannot be read afterwards.
    """

    def __init__(self, objective: Objective, model: nnx.Module, corpus: Corpus, plan: Plan) -> None:
        self._objective, self._corpus, self._plan = objective, corpus, plan
        self._graph, (parameters, rest) = nnx.graphdef(model), nnx.state(model, _TRAINED, ...)
        self._optimizer = objective.optimizer(plan.num_steps)
        self.start = copy_to_host(State(parameters, rest, jax.jit(self._optimizer.init)(parameters)))
        mesh = Mesh(jax.devices(), (BATCH_AXIS,))
        self._whole, self._sliced = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(BATCH_AXIS))
        self.step = jax.jit(self._step, out_shardings=self._whole, donate_argnames="state")
        for leaf in jax.tree.leaves(self._draw(0)):
            if len(leaf) % mesh.size:
                raise InputError(f"A batch of {len(leaf)} cannot be split over {mesh.size} devices; change batch_size.")

    def model(self, state: State) -> Any:
        return nnx.merge(self._graph, state.parameters, state.rest, copy=True)

    def replicate(self, state: State) -> State:
        """Gives every device a copy of a state that is on the host. None shares memory with the original."""
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self._whole, np.array(x)), state)

    def batch(self, number: int, readers: Executor) -> Batch:
        """Returns a step's batch, of which this process decodes only its own devices' images."""

        def pixels(images: np.ndarray) -> np.ndarray:
            flat = np.stack(list(readers.map(self._corpus.pixels, images.ravel().tolist())))
            return flat.reshape(*images.shape, *flat.shape[1:])

        def spread(values: np.ndarray, convert: Any = np.asarray) -> jax.Array:
            slices = self._sliced.addressable_devices_indices_map(values.shape)
            shards = [jax.device_put(convert(values[index]), device) for device, index in slices.items()]
            return jax.make_array_from_single_device_arrays((len(values), *shards[0].shape[1:]), self._sliced, shards)

        images, labels = self._draw(number)
        return Batch(jax.tree.map(functools.partial(spread, convert=pixels), images), jax.tree.map(spread, labels))

    def _draw(self, number: int) -> Batch:
        return self._objective.draw(self._corpus, np.random.default_rng([self._plan.seed, number]))

    def _step(self, state: State, batch: Batch, number: jax.Array) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(self._plan.seed), number)
        time = Time(number, number / self._plan.num_steps)
        batch = batch._replace(images=jax.tree.map(as_fractions, batch.images))

        def loss(parameters: Any) -> tuple[jax.Array, tuple[Metrics, Any]]:
            model = self.model(state._replace(parameters=parameters))
            if self._plan.precision == MIXED:
                model = with_mixed_convolutions(model)
            value, metrics = self._objective.loss(model, batch, key, time)
            return value, ({"loss": value, **metrics}, nnx.state(model, nnx.Not(_TRAINED)))

        with products_in(self._plan.precision):
            gradients, (metrics, rest) = jax.grad(loss, has_aux=True)(state.parameters)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.parameters)
        model = self.model(State(optax.apply_updates(state.parameters, updates), rest, None))
        self._objective.after_step(model, time)
        parameters, rest = nnx.state(model, _TRAINED, ...)
        sizes = {"gradient_norm": optax.tree.norm(gradients), "weight_norm": optax.tree.norm((parameters, rest))}
        return State(parameters, rest, optimizer), jax.tree.map(jnp.float32, metrics | sizes)
