"""Finds the matrix products and convolutions of a traced function, with the precision of each."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend import core

from ifr_jax.runtime import precision as runtime

FULL = jax.lax.Precision.HIGHEST
ROUNDED = {"tf32": jax.lax.Precision.HIGH, "mixed": jax.lax.DotAlgorithmPreset.BF16_BF16_F32}

_EXPONENT_BITS, _BFLOAT16_MANTISSA_BITS, _TF32_MANTISSA_BITS = 8, 7, 10


@contextlib.contextmanager
def fresh_traces():
    """For a change that JAX's caches know nothing of."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


def as_on_an_accelerator():
    """Makes "mixed" ask for what it does on a GPU or TPU. A CPU can trace that, but not always compile it."""
    return mock.patch.object(runtime, "_is_on_cpu", lambda: False)


@contextlib.contextmanager
def imitating_rounding():
    """Rounds the inputs of matrix products as an accelerator would. A CPU ignores their precision."""
    product = jax.lax.dot_general_p
    bind = product.bind
    kept_bits = {(ROUNDED["tf32"],) * 2: _TF32_MANTISSA_BITS, (jax.lax.Precision.DEFAULT,) * 2: _BFLOAT16_MANTISSA_BITS}

    def rounding(*inputs, **options):
        if bits := kept_bits.get(options["precision"]):
            inputs = [jax.lax.reduce_precision(x, _EXPONENT_BITS, bits) if x.dtype.kind == "f" else x for x in inputs]
        return bind(*inputs, **options)

    with fresh_traces(), mock.patch.object(product, "bind", rounding):
        yield


def equations(function, *arguments):
    """Returns the equations of a fresh trace, at any depth."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from within(inner)
            if "jaxprs" in equation.params:  # A linear solve keeps its programs in a named tuple.
                for inner in filter(None, equation.params["jaxprs"]):
                    yield from within(inner.jaxpr)

    return list(within(jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments).jaxpr))


def products(function, *arguments):
    """Returns the name and the precision of each product."""
    wanted = [each for each in equations(function, *arguments) if "precision" in each.params]
    return [(each.primitive.name, _precision(each)) for each in wanted]


def precisions(function, *arguments):
    return {precision for _, precision in products(function, *arguments)}


def _precision(equation):
    """A convolution ignores an algorithm, so there the type of its inputs decides."""
    precision = equation.params["precision"]
    if isinstance(precision, tuple):
        (precision,) = set(precision)
    takes_bfloat16 = all(each.aval.dtype == jnp.bfloat16 for each in equation.invars)
    if equation.primitive.name == "conv_general_dilated" and precision == ROUNDED["mixed"] and not takes_bfloat16:
        return None
    return precision
