"""Groups a batch's steps and launches its kernels, in compiled calls to the driver."""

from typing import Any

import numpy as np

from warptape.kernels.addresses import call, ints_at, record_of
from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.gpu.source import BLOCK_THREADS
from warptape.kernels.jit import brief_kernel, kernel, subroutine

BLOCKS_MAX = 65_535
PARTS_MAX = 16
GATHER, BOOKS, FIRST_PHASE = range(3)

_ARRIVED = ("arrived_steps", "arrived_rows", "arrived_places", "arrived_starts")
_GROUPED = ("entries", "starts")
_SHARED = ("state", "pool", "ports", "constants", "books", "queries", "book_faults", "overflows")
_COUNTS = ("step_count", "group_count", "steps_max", "port_count", "query_count")
BATCH = np.dtype(
    [
        *((name, "i8") for name in (*_ARRIVED, *_GROUPED, *_SHARED, *_COUNTS)),
        ("results", "i8", (OUTPUTS_MAX,)),
    ]
)
"""Every kernel's argument: `Batch` in prelude.cu."""

DRIVER_FUNCTIONS = ("cuCtxSetCurrent", "cuLaunchKernel", "cuStreamSynchronize")
LAUNCHER = np.dtype(
    [
        *((name, "i8") for name in (*DRIVER_FUNCTIONS, "context", "stream")),
        ("first_groups", "i8", (PARTS_MAX + 1,)),  # of each part, and then the count of all
        # The rest are addresses.
        ("batch", "i8"),
        ("arguments", "i8"),  # of a word that holds `batch`
        ("launches", "i8"),
        ("starts", "i8"),  # of all the groups, on the device
        ("step_slots", "i8"),
        ("group_of", "i8"),  # an int for each instrument, 0 between batches
        ("members", "i8"),  # an int for each group: its instrument
        ("groups", "i8"),  # an int for each step: its group
    ]
)

LAUNCH = np.dtype([(name, "i8") for name in ("kernel", "blocks_across", "step_threads", "group_threads")])
"""A kernel, with how many threads it wants for each step and for each group."""

batch_at, launcher_at, launch_at = record_of(BATCH), record_of(LAUNCHER), record_of(LAUNCH)


@kernel
def gather(launcher_address: int, step_count: int, part_steps: int) -> int:
    """Start to bring the steps to the device, each part's grouped by instrument.

    Like the other calls here, it returns the driver's first error, or 0.
    """
    return _gather(launcher_at(launcher_address, 0), step_count, part_steps)


@brief_kernel
def gather_few(launcher_address: int, step_count: int, part_steps: int) -> int:
    return _gather(launcher_at(launcher_address, 0), step_count, part_steps)


@brief_kernel
def launch(launcher_address: int, part: int, first: int, stop: int) -> int:
    """Make the launches from `first` up to `stop`, for the groups of one part."""
    launcher = launcher_at(launcher_address, 0)
    batch = batch_at(launcher.batch, 0)
    batch.starts = launcher.starts + 4 * launcher.first_groups[part]
    batch.group_count = launcher.first_groups[part + 1] - launcher.first_groups[part]
    return _launch_each(launcher, batch, first, stop)


@kernel
def wait(launcher_address: int) -> int:
    launcher = launcher_at(launcher_address, 0)
    return int(call(launcher.cuStreamSynchronize, (launcher.stream,)))


@subroutine
def _gather(launcher: Any, step_count: int, part_steps: int) -> int:
    batch = batch_at(launcher.batch, 0)
    batch.step_count, batch.group_count, batch.starts = step_count, 0, launcher.starts
    for part, first in enumerate(range(0, max(step_count, 1), part_steps)):
        _group_by_instrument(launcher, batch, first, min(first + part_steps, step_count))
        launcher.first_groups[part + 1] = batch.group_count
    return _launch_each(launcher, batch, GATHER, BOOKS)


@subroutine
def _launch_each(launcher: Any, batch: Any, first: int, stop: int) -> int:
    error = call(launcher.cuCtxSetCurrent, (launcher.context,))
    for index in range(first, stop):
        own = launch_at(launcher.launches, index)
        threads = batch.step_count * own.step_threads + batch.group_count * own.group_threads
        blocks = min(threads // BLOCK_THREADS + 1, BLOCKS_MAX)
        if own.kernel and not error:
            shape = (own.blocks_across, blocks, 1, BLOCK_THREADS, 1, 1, 0)
            error = call(
                launcher.cuLaunchKernel, (own.kernel, *shape, launcher.stream, launcher.arguments, 0)
            )
    return int(error)


@subroutine
def _group_by_instrument(launcher: Any, batch: Any, first: int, stop: int) -> None:
    """A stable counting sort of some steps. Their groups follow the batch's, in order of first arrival."""
    slots, places = ints_at(launcher.step_slots), ints_at(batch.arrived_places)
    starts = ints_at(batch.arrived_starts + 4 * batch.group_count)
    group_of, members, groups = (
        ints_at(launcher.group_of),
        ints_at(launcher.members),
        ints_at(launcher.groups),
    )
    group_count, starts[0] = 0, first
    for index in range(first, stop):
        instrument = slots[index]
        # Groups are numbered from 1. Whether one is new cannot be predicted, so there is no branch.
        is_new = group_of[instrument] == 0
        members[group_count], starts[group_count + 1] = instrument, 0
        group_count += is_new
        group = group_of[instrument] = group_of[instrument] + is_new * group_count
        groups[index], places[index] = group - 1, starts[group]
        starts[group] += 1
    for group in range(group_count):
        starts[group + 1] += starts[group]
        group_of[members[group]] = 0
    for index in range(first, stop):
        places[index] += starts[groups[index]]
    batch.group_count += group_count
