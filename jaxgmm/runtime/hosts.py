"""Runs that span several processes, each with rows of its own."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxgmm.data.columns import describe_columns
from jaxgmm.data.coreset import draw_coreset
from jaxgmm.data.table import NEUTRAL_EXTRAS, Table
from jaxgmm.numerics.arrays import take
from jaxgmm.runtime.programs import own_settings
from jaxgmm.shapes import PyTree


def is_local(device: jax.Device) -> bool:
    return device.process_index == jax.process_index()


def spans_hosts(devices: Sequence[jax.Device] | None) -> bool:
    return devices is not None and len({device.process_index for device in devices}) > 1


def gather_from_hosts(tree: PyTree) -> PyTree:
    """Every process's arrays, stacked, at full precision."""
    with own_settings():
        return multihost_utils.process_allgather(tree)


def agreed(tree: PyTree, devices: Sequence[jax.Device] | None) -> PyTree:
    """The first host's values: all must decide alike, even if their hardware rounds differently."""
    return take(gather_from_hosts(tree), 0) if spans_hosts(devices) else tree


def join_hosts(rows: Table, sample_size: int) -> tuple[Table, Table]:
    """Rows of one form on every host, and a sample from all of them."""
    count, n_columns = rows.values.shape
    facts = [n_columns, rows.has_missing, *(name in rows.extras for name in NEUTRAL_EXTRAS)]
    facts = gather_from_hosts(np.array(facts, int))
    if np.ptp(facts[:, 0]):
        raise ValueError(f"The hosts' rows have different numbers of columns: {facts[:, 0]}.")
    has_missing, *are_used = facts[:, 1:].any(0)
    neutral = {
        name: np.full(count, value)
        for (name, value), is_used in zip(NEUTRAL_EXTRAS.items(), are_used, strict=True)
        if is_used
    }
    rows = Table(rows.values, rows.names, neutral | rows.extras, bool(has_missing))
    size, key = sample_size // len(facts) + 1, np.array([0, jax.process_index()], np.uint32)
    sample = draw_coreset(rows, size, describe_columns(rows, shared_scale=False).units, key)
    slots = np.arange(2 * size)
    weights = np.where(slots < len(sample.values), rows.total_weight / sample.total_weight, 0)
    padded = sample.take(slots % len(sample.values))
    weights *= 1 if padded.weights is None else padded.weights
    parts = gather_from_hosts((padded.values, padded.extras, weights))
    values, extras, weights = take(parts, parts[2] > 0)
    return rows, Table(values, rows.names, extras).with_extras(
        sample_weight=weights / weights.mean()
    )
