"""Groups a batch's steps and launches its kernels, in compiled calls to the driver."""

from time import CLOCK_MONOTONIC
from typing import Any

import numpy as np

from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.gpu.source import BLOCK_THREADS
from warptape.kernels.native.addresses import call, integers, ints_at, longs_at, record_of
from warptape.kernels.native.jit import brief_kernel, kernel, lean_kernel, subroutine
from warptape.kernels.native.stages import FINISHED, UNFINISHED
from warptape.kernels.native.system import clock_ns

BLOCKS_MAX = 65_535
PARTS_MAX = 16
GATHER, BOOKS, FIRST_PHASE = range(3)

_ARRIVED = ("arrived_steps", "arrived_rows", "arrived_places", "arrived_starts")
_GROUPED = ("entries", "starts")
_SHARED = ("state", "pool", "ports", "constants", "books", "queries", "book_faults", "skips", "overflows")
_COUNTS = ("step_count", "group_count", "steps_max", "port_count", "query_count")
BATCH = np.dtype(
    [
        *((name, "i8") for name in (*_ARRIVED, *_GROUPED, *_SHARED, *_COUNTS)),
        ("results", "i8", (OUTPUTS_MAX,)),
    ]
)
"""Every kernel's argument: `Batch` in prelude.cu."""

DRIVER_FUNCTIONS = (
    "cuCtxSetCurrent",
    "cuLaunchKernel",
    "cuStreamSynchronize",
    "cuStreamQuery",
    "cuMemcpyAsync",
)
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
        ("counts", "i8"),  # an int for each instrument, 0 between batches
        ("members", "i8"),  # an int for each group: its instrument
    ]
)

LAUNCH = integers("kernel", "blocks_across", "step_threads", "group_threads")
"""A kernel, with how many threads it wants for each step and for each group."""

PROMPT = integers(
    "clock_s", "clock_ns", "launcher", "launch_count", "routes", "route_count", "row_counts", "error"
)
"""The record of `run_promptly`."""
ROUTE = integers("on_host", "on_device", "row_bytes", "direct_bytes_max")
"""How an output's rows reach the host: written there if they are few, and otherwise copied."""
PROMPT_WAIT_NS = 5_000_000
_NOT_READY = 600  # the driver's code

batch_at, launcher_at, launch_at = record_of(BATCH), record_of(LAUNCHER), record_of(LAUNCH)
prompt_at, route_at = record_of(PROMPT), record_of(ROUTE)


@lean_kernel
def run_promptly(prompt_address: int, step_count: int) -> int:
    """A whole batch with no host operation. It is left unfinished if the GPU fails, or is slow."""
    prompt = prompt_at(prompt_address, 0)
    launcher = launcher_at(prompt.launcher, 0)
    row_counts = longs_at(prompt.row_counts)
    batch = batch_at(launcher.batch, 0)
    if not step_count:
        return FINISHED
    for output in range(prompt.route_count):
        route = route_at(prompt.routes, output)
        is_direct = row_counts[output] * route.row_bytes <= route.direct_bytes_max
        batch.results[output] = route.on_host if is_direct else route.on_device
    error = _gather(launcher, step_count, step_count)
    error = error or _launch_each(launcher, batch, BOOKS, prompt.launch_count)
    for output in range(prompt.route_count):
        route = route_at(prompt.routes, output)
        if batch.results[output] != route.on_host and not error:
            copy = route.on_host, route.on_device, row_counts[output] * route.row_bytes, launcher.stream
            error = call(launcher.cuMemcpyAsync, copy)
    error = error or _NOT_READY
    deadline_ns = clock_ns(CLOCK_MONOTONIC, prompt_address) + PROMPT_WAIT_NS
    while error == _NOT_READY and clock_ns(CLOCK_MONOTONIC, prompt_address) < deadline_ns:
        error = call(launcher.cuStreamQuery, (launcher.stream,))
    prompt.error = 0 if error == _NOT_READY else error
    return UNFINISHED if error else FINISHED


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
            arguments = (own.kernel, *shape, launcher.stream, launcher.arguments, 0)
            error = call(launcher.cuLaunchKernel, arguments)
    return int(error)


@subroutine
def _group_by_instrument(launcher: Any, batch: Any, first: int, stop: int) -> None:
    """A stable counting sort of some steps. Their groups follow the batch's, in order of first arrival."""
    slots, places = ints_at(launcher.step_slots), ints_at(batch.arrived_places)
    starts = ints_at(batch.arrived_starts + 4 * batch.group_count)
    counts, members = ints_at(launcher.counts), ints_at(launcher.members)
    group_count = 0
    for index in range(first, stop):
        # Whether an instrument is new cannot be predicted, so there is no branch.
        instrument = members[group_count] = slots[index]
        count = counts[instrument]
        counts[instrument] = count + 1
        group_count += count == 0
    starts[0] = first
    for group in range(group_count):  # each count becomes the place of its instrument's next step
        starts[group + 1] = starts[group] + counts[members[group]]
        counts[members[group]] = starts[group]
    for index in range(first, stop):
        instrument = slots[index]
        place = places[index] = counts[instrument]
        counts[instrument] = place + 1
    for group in range(group_count):
        counts[members[group]] = 0
    batch.group_count += group_count
