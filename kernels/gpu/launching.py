"""Groups a batch's steps and launches its kernels, in one compiled call that does not take the GIL."""

import numpy as np

from warptape.kernels.addresses import call, ints_at, prefetch, record_of, step_at
from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.gpu.source import BLOCK_THREADS
from warptape.kernels.jit import kernel, subroutine
from warptape.kernels.records import STEP

BLOCKS_MAX = 65_535
PREFETCH_STEPS, STEP_BYTES = 32, STEP.itemsize

_ARRIVED = ("arrived_steps", "arrived_rows", "arrived_places", "arrived_starts")
_GROUPED = ("entries", "starts")
_SHARED = ("state", "ports", "constants", "books", "queries", "book_faults")
_COUNTS = ("step_count", "group_count", "steps_max", "port_count", "query_count")
BATCH = np.dtype(
    [
        *((name, "i8") for name in (*_ARRIVED, *_GROUPED, *_SHARED, *_COUNTS)),
        *((name, "i8", (OUTPUTS_MAX,)) for name in ("results", "held_results", "row_bytes")),
    ]
)
"""Every kernel's argument: `Batch` in prelude.cu."""

DRIVER_FUNCTIONS = ("cuCtxSetCurrent", "cuLaunchKernel", "cuStreamSynchronize")
LAUNCHER = np.dtype(
    [
        *((name, "i8") for name in (*DRIVER_FUNCTIONS, "context", "stream")),
        # The rest are addresses.
        ("batch", "i8"),
        ("arguments", "i8"),  # of a word that holds `batch`
        ("launches", "i8"),
        ("group_of", "i8"),  # an int for each instrument, 0 between batches
        ("members", "i8"),  # an int for each group: its instrument
        ("groups", "i8"),  # an int for each step: its group
    ]
)

LAUNCH = np.dtype([(name, "i8") for name in ("kernel", "blocks_across", "step_threads", "group_threads")])
"""A kernel, with how many threads it wants for each step and for each group."""

batch_at, launcher_at, launch_at = record_of(BATCH), record_of(LAUNCHER), record_of(LAUNCH)


@kernel
def launch(launcher_address: int, step_count: int, first: int, stop: int, then_wait: bool) -> int:
    """Make the launches from `first` up to `stop`. Returns the driver's first error, or 0."""
    launcher = launcher_at(launcher_address, 0)
    batch = batch_at(launcher.batch, 0)
    if first == 0:
        batch.step_count, batch.group_count = step_count, _group_by_instrument(launcher_address, step_count)
    error = call(launcher.cuCtxSetCurrent, (launcher.context,))
    for index in range(first, stop):
        own = launch_at(launcher.launches, index)
        threads = step_count * own.step_threads + batch.group_count * own.group_threads
        blocks = min(threads // BLOCK_THREADS + 1, BLOCKS_MAX)
        if own.kernel and not error:
            shape = (own.blocks_across, blocks, 1, BLOCK_THREADS, 1, 1, 0)
            error = call(
                launcher.cuLaunchKernel, (own.kernel, *shape, launcher.stream, launcher.arguments, 0)
            )
    if then_wait and not error:
        error = call(launcher.cuStreamSynchronize, (launcher.stream,))
    return int(error)


@subroutine
def _group_by_instrument(launcher_address: int, count: int) -> int:
    """A stable counting sort, with groups in order of first arrival. Returns how many there are."""
    launcher = launcher_at(launcher_address, 0)
    batch = batch_at(launcher.batch, 0)
    steps, places, starts = batch.arrived_steps, ints_at(batch.arrived_places), ints_at(batch.arrived_starts)
    group_of, members, groups = (
        ints_at(launcher.group_of),
        ints_at(launcher.members),
        ints_at(launcher.groups),
    )
    group_count = starts[0] = starts[1] = 0
    for index in range(count):
        prefetch(steps + (index + PREFETCH_STEPS) * STEP_BYTES)
        instrument = step_at(steps, index).instrument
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
    for index in range(count):
        places[index] += starts[groups[index]]
    return group_count
