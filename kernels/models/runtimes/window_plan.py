"""Which windows a batch of steps completes, in the form that windows.cu lays them out from."""

from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Ints, Ints32


class WindowPlan(NamedTuple):
    order: Ints32
    """The steps that have inputs, by instrument."""
    due: Ints32
    """A `Window` for each of the `due_steps`, whose target is its place in a call of the model."""
    due_steps: Ints32
    kept: Ints32
    """The last `Window` of each instrument, whose target is its history."""


def plan_windows(instruments: Ints32, steps: Ints, seen: Ints, window: int, call_size: int) -> WindowPlan:
    """For those `steps` of the `instruments`. `seen` counts each instrument's rows, and is moved on."""
    order = steps[np.argsort(instruments[steps], kind="stable")].astype(np.int32)
    owners = instruments[order]
    firsts = np.searchsorted(owners, owners)
    counts = np.arange(1, len(order) + 1) - firsts
    windows = np.column_stack([owners, firsts, counts, owners]).astype(np.int32)
    is_due, is_last = seen[owners] + counts >= window, np.diff(owners, append=-1) != 0
    seen[owners[is_last]] += counts[is_last]
    due = windows[is_due]
    due[:, -1] = np.arange(len(due)) % call_size
    return WindowPlan(order, due, order[is_due], windows[is_last])
