"""Runs that span several processes, each with rows of its own."""

import io
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxgmm.data.columns import describe_columns
from jaxgmm.data.coreset import draw_coreset
from jaxgmm.data.groups import group_numbers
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


def with_all_hosts_groups(table: Table) -> Table:
    """So that a group has the same number on every host, whether or not it has rows there."""
    file = io.BytesIO()
    np.save(file, np.empty(0) if table.groups is None else table.groups)
    own = np.frombuffer(file.getvalue(), np.uint8)
    room = gather_from_hosts(np.int64(len(own))).max()
    each = [np.load(io.BytesIO(part)) for part in gather_from_hosts(np.resize(own, room))]
    if not any(map(len, each)):
        return table
    if table.groups is None or not all(map(len, each)):
        raise ValueError("Some hosts' rows have groups, and others' have none.")
    labels = np.unique(np.concatenate(each))
    # For every host's, so that all refuse a mix of types.
    numbers = [group_numbers(part, labels) for part in each][jax.process_index()]
    return replace(table.with_extras(groups=numbers[table.extras["groups"]]), groups=labels)


def join_hosts(rows: Table, sample_size: int) -> tuple[Table, Table]:
    """Rows of one form on every host, and a sample from all of them."""
    count, n_columns = rows.values.shape
    ranks = [np.ndim(rows.extras.get(name, 0)) for name in NEUTRAL_EXTRAS]
    facts = gather_from_hosts(np.array([n_columns, rows.has_missing, *ranks], int))
    if np.ptp(facts[:, 0]):
        raise ValueError(f"The hosts' rows have different numbers of columns: {facts[:, 0]}.")
    if ((facts > 0) & (facts < facts.max(0))).any():
        raise ValueError("Some hosts' errors are standard errors, and others' are covariances.")
    has_missing, *ranks = facts[:, 1:].max(0).tolist()
    neutral = {
        name: np.full((count, *[n_columns] * (rank - 1)), value)
        for (name, value), rank in zip(NEUTRAL_EXTRAS.items(), ranks, strict=True)
        if rank
    }
    rows = replace(rows, extras=neutral | rows.extras, missing_elsewhere=bool(has_missing))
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
