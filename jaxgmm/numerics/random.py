"""Counter-based random draws that fuse into the loops around them.

`jax.random` runs Threefry as a rolled loop on the CPU, at 3.5 ns a uniform and 170 ns a gamma
draw. The same cipher written inline costs under half of that, and a tenth. Each draw is addressed
by (key, stream, index), so it does not depend on how rows or chains are split into blocks.
"""

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import select, stored, take
from jaxgmm.numerics.batching import batchwise
from jaxgmm.numerics.special import log, plain_log
from jaxgmm.shapes import Array, Float, Int

Key = Int[Array, "2"]

_ALWAYS_PASSES, _FAILED = 1e30, 100.0
"""A shape for a plain normal, and a result that no attempt can have."""
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_GROUP = 8
_N_ATTEMPTS = 6
"""All fail at most once in 8e7 draws, which is rarer than any one value of a 23-bit uniform."""


class Stream(enum.IntEnum):
    """Uses of one key that must not share draws."""

    SUBKEY = 1
    LABELS = 2
    UNIFORM = 3
    SUBSET = 4
    SWAP = 5
    START = 6
    LIBRARY = 7
    SPLITS = 8
    CONCENTRATION = 11
    DOF = 12
    FAMILY = 13
    GAMMA = 16  # and upwards, one for each round of rejection
    CELLS = 2**16  # and upwards, one for each column


class Sibling(enum.IntEnum):
    """Parts of a step that need several streams, and so a key of their own."""

    JUMP = 1
    FAMILY_MOVE = 2
    MULTIPLIERS = 3
    NOISE = 4
    MARGINAL = 5
    TRIAL = 6
    CELLS = 7
    GROUPS = 8
    RESCALING = 9


def threefry(key: Sequence[Array] | Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Encrypt two uint32 counters with Threefry-2x32-20, on NumPy or JAX arrays."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    left, right = left + schedule[0], right + schedule[1]
    for step in range(20):
        rotation = _ROTATIONS[step % 8]
        left = left + right
        right = ((right << np.uint32(rotation)) | (right >> np.uint32(32 - rotation))) ^ left
        if step % 4 == 3:
            turn = step // 4 + 1
            left = left + schedule[turn % 3]
            right = right + schedule[(turn + 1) % 3] + np.uint32(turn)
    return left, right


def key_words(key: Array) -> Key:
    """The two words of a JAX key, typed or raw."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return (jax.random.key_data(key) if typed else key)[-2:]


def subkeys(key: Key, count: int) -> Int[np.ndarray, "count 2"]:
    """Independent keys made on the host, where nothing needs compiling."""
    index = np.arange(count, dtype=np.uint32)
    return np.stack(threefry(key[:, None], index, np.full_like(index, Stream.SUBKEY)), axis=-1)


def offset_key(key: Key, index: Array) -> Key:
    """The index-th key after a hashed one. Threefry needs keys to differ, not to look random."""
    return key + np.array([0, 1], np.uint32) * jnp.asarray(index).astype(jnp.uint32)


def sibling_key(key: Key, number: Sibling) -> Key:
    """One more key for the same step, which `offset_key` never reaches."""
    return key + np.array([number, 0], np.uint32)


def derive(key: Key, stream: Stream, index: Array = 0) -> Key:
    """An independent key, for a purpose that takes a whole key."""
    return jnp.stack(_bits(key, stream, index))


def _bits(key: Sequence[Array] | Array, stream: Array, index: Array) -> tuple[Array, Array]:
    return threefry(
        key, jnp.asarray(index).astype(jnp.uint32), jnp.asarray(stream).astype(jnp.uint32)
    )


def _open_unit(bits: Array, width: int = 32) -> Array:
    """A float32 strictly between 0 and 1, from the top of a `width`-bit integer."""
    kept = min(width, 23)
    return ((bits >> (width - kept)).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-kept


def _gaussian(radial: Array, angular: Array) -> Array:
    """Box and Muller's transform. The series for the sine makes it 11 times as quick on a CPU."""
    angle = math.pi * (angular - 0.5)
    series = 1.0
    for power in (11, 9, 7, 5, 3):
        series = 1 - angle * angle * (1 / (power * (power - 1))) * series
    return jnp.sqrt(-2 * plain_log(radial)) * angle * series


def uniform_at(key: Key, stream: Array, index: Int[Array, "..."]) -> Float[Array, "..."]:
    """One uniform in (0, 1) for each index."""
    return _open_unit(_bits(key, stream, index)[0])


def normal_at(key: Key, stream: Array, index: Int[Array, "..."]) -> Float[Array, "..."]:
    return _gaussian(*map(_open_unit, _bits(key, stream, index)))


def uniform(key: Key, shape: tuple[int, ...], stream: int = Stream.UNIFORM) -> Float[Array, "..."]:
    return uniform_at(key, stream, lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))


def variates(key: Key, shapes: Float[Array, " M"], count: int) -> tuple[Array, Array, Array]:
    """Logs of Gamma(shapes, 1) draws, then `count` normals, then `count` uniforms.

    Marsaglia and Tsang's method accepts or rejects a normal for each gamma. On a CPU the other
    draws ride along, since every copy of the generator takes long to compile. The logs stay
    finite however small the shape.
    """
    size, is_apart = len(shapes), hardware.traced().is_accelerator
    shapes = lax.optimization_barrier(shapes) if is_apart else shapes
    boosted = shapes < 1
    centres = jnp.where(boosted, shapes + 1, shapes) - 1 / 3
    along = np.full(0 if is_apart else count, _ALWAYS_PASSES, np.float32)
    narrow = jnp.concatenate([centres.astype(jnp.float32), along])
    index = lax.iota(jnp.uint32, size + count)
    normals, uniforms = _passing(_normal_and_uniform, key, index[: len(narrow)], narrow)
    roots = 1 + (normals[:size] * lax.rsqrt(9 * narrow[:size])).astype(shapes.dtype)
    boost = jnp.where(boosted, jnp.log(uniforms[:size]).astype(shapes.dtype) / shapes, 0)
    logs = log(centres * roots**3) + boost
    if is_apart:
        return lax.optimization_barrier(logs), *_candidate(
            Stream.GAMMA, key[0], key[1], index[size:]
        )
    return stored(logs), normals[size:], uniforms[size:]


def gamma_at(
    key: Key, index: Int[Array, "*shape"], shapes: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """One Gamma(shape, 1) draw for each index. Shapes must exceed a half."""
    centres = (shapes - 1 / 3).astype(jnp.float32)
    (normals,) = _passing(_normal_alone, key, index.ravel(), centres.ravel())
    roots = 1 + normals.reshape(shapes.shape) * lax.rsqrt(9 * centres)
    return (centres * roots**3).astype(shapes.dtype)


def _passing(attempt: Callable, key: Key, index: Array, centres: Array) -> tuple[Array, ...]:
    """The results of each entry's first attempt that passes."""
    if hardware.traced().is_accelerator:
        return _first_passing(attempt, *jnp.broadcast_arrays(*key, index), centres)
    spare = 0, -len(index) % _GROUP
    padded = stored(jnp.pad(centres, spare, constant_values=_ALWAYS_PASSES))
    inputs = *jnp.broadcast_arrays(*key, jnp.pad(index, spare)), padded
    results = batchwise(partial(_retry, attempt))(attempt(Stream.GAMMA, *inputs), *inputs)
    return take(results, slice(len(index)))


def _first_passing(attempt: Callable, *inputs: Array) -> tuple[Array, ...]:
    """Make all attempts at once: one launch, where a loop would wait for the host in each round."""
    attempts = [attempt(Stream.GAMMA + n, *inputs) for n in range(_N_ATTEMPTS)]
    results = tuple(jnp.full_like(a, 0.5) for a in attempts[0])
    for earlier in reversed(attempts):
        results = select(earlier[-1] == _FAILED, results, earlier)
    return results


def _retry(attempt: Callable, results: tuple[Array, ...], *inputs: Array) -> tuple[Array, ...]:
    """Repeat the attempts that failed. As few do, a round takes one from each group."""
    size = len(results[0])
    places = lax.iota(jnp.int32, size).reshape(_GROUP, -1)

    def first_failed(results: tuple[Array, ...]) -> Int[Array, " groups"]:
        return reduce(jnp.minimum, jnp.where(results[-1] == _FAILED, places, size))

    def retry(carry: tuple) -> tuple:
        place, stream, results = carry
        retried = attempt(stream + 1, *(a.at[place].get(mode="clip") for a in inputs))
        results = select(places == place[None], take(retried, None), results)
        following = first_failed(results)
        return following, jnp.where(following == place, stream + 1, first_stream), results

    first_stream = jnp.full(size // _GROUP, Stream.GAMMA, jnp.uint32)
    results = tuple(a.reshape(places.shape) for a in results)
    start = first_failed(results), first_stream, results
    results = lax.while_loop(lambda carry: carry[0].min() < size, retry, start)[2]
    return tuple(a.ravel() for a in results)


def _normal_and_uniform(stream: Array, *inputs: Array) -> tuple[Array, Array]:
    z, uniform = _candidate(stream, *inputs[:3])
    ratio = uniform / _chance(z := stored(z), inputs[3])
    return z, stored(jnp.where(ratio < 1, ratio, _FAILED))  # if it passes, the ratio is uniform


def _normal_alone(stream: Array, *inputs: Array) -> tuple[Array]:
    """With one result, the cipher runs once and not twice."""
    z, uniform = _candidate(stream, *inputs[:3])
    return (stored(jnp.where(uniform < _chance(z, inputs[3]), z, _FAILED)),)


def _candidate(stream: Array, first: Array, second: Array, index: Array) -> tuple[Array, Array]:
    high, low = _bits((first, second), stream, index)
    z = _gaussian(_open_unit(high), _open_unit(low >> 11, 21))
    return z, _open_unit((high & 511) << 11 | low & 2047, 20)


def _chance(z: Array, centres: Array) -> Array:
    t = z * lax.rsqrt(9 * centres)
    # log(1 + t) less its first three terms, which cancel in float32 when t is small.
    series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t * (1 / 7 - t * (1 / 8)))))
    direct = plain_log(1 + t) - t * (1 - t * (1 / 2 - t * (1 / 3)))
    chance = jnp.exp(3 * centres * jnp.where(abs(t) < 0.1, series, direct))
    # A NaN or infinite shape must end the loop, and will show in the result.
    return jnp.where(abs(centres) < jnp.inf, jnp.where(t > -1, chance, 0), 1)
