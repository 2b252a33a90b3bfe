"""The host's side of the resident kernel's protocol, which `resident.cu` describes."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from warptape.kernels.jit import kernel, subroutine
from warptape.kernels.lstm.runs import is_valid
from warptape.kernels.lstm.simd import element_at

STOP = 255
"""The symbol that ends the kernel. It is also the mask of a tag's symbol."""
ANSWERED, STOPPED, LOST, NEW_SYMBOL = range(4)

PREPARED, STOPPED_AT, SERIAL, ANSWER = 0, 1, 16, 32
"""Places in the mailbox's words, which end with the request. The host and GPU write separate cache lines."""
_SPINS_MAX = 2**35


def request_start(outputs: int) -> int:
    return ANSWER + (outputs + 15) // 16 * 16


@intrinsic
def _load(_: Any, words: Any, index: Any) -> Any:
    """A read that the compiler may not lift out of a loop."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load_atomic(element_at(context, builder, words, *arguments), "acquire", 8)

    return types.int64(words, types.intp), generate


@intrinsic
def _flush(_: Any) -> Any:
    """Earlier writes may not be put off beyond this."""

    def generate(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), generate


@subroutine
def _tag(serial: int, symbol: int) -> int:
    return (serial << 8 | symbol) << 32


@subroutine
def await_prepared(words: NDArray) -> bool:
    """Wait until the windows have moved on by the last request."""
    spins = 0
    while _load(words, PREPARED) < words[SERIAL] - 1 and spins < _SPINS_MAX:
        spins += 1
    return spins < _SPINS_MAX


@subroutine
def ask(words: NDArray, symbol: int, inputs: NDArray, scores: NDArray) -> int:
    """Send one step, and wait for its scores. The request's serial number is spent either way."""
    serial = words[SERIAL]
    tag, request = _tag(serial, symbol), words[len(words) - len(inputs) :]
    # Plain writes vectorise, so the GPU's polling seldom takes away a line that is half written.
    for column in range(len(inputs)):
        request[column] = tag | np.float32(inputs[column]).view(np.uint32)
    _flush()
    words[SERIAL] += 1
    column = 0
    for _ in range(_SPINS_MAX):
        word = _load(words, ANSWER + column)
        if word >> 32 == tag >> 32:
            scores[column] = np.uint32(word).view(np.float32)
            column += 1
            if column == len(scores):
                return ANSWERED
        elif _load(words, STOPPED_AT) == serial:
            return STOPPED
    return LOST


@kernel
def ask_each(
    words: NDArray,
    symbols: NDArray,
    inputs: NDArray,
    start: int,
    steps: NDArray,
    history: NDArray,
    scores: NDArray,
) -> tuple[int, int]:
    """Score and remember the steps from `start` on. Returns how that ended, and at which step."""
    window = history.shape[1]
    for step in range(start, len(symbols)):
        symbol = symbols[step]
        if symbol >= len(steps):
            return NEW_SYMBOL, step
        for column in range(scores.shape[1]):
            scores[step, column] = np.nan
        if not is_valid(inputs, step):
            continue
        outcome = ask(words, symbol, inputs[step], scores[step]) if await_prepared(words) else LOST
        if outcome != ANSWERED:
            return outcome, step
        if window:
            row = history[symbol, steps[symbol] % window]
            for column in range(len(row)):
                row[column] = inputs[step, column]
        steps[symbol] += 1
        for column in range(scores.shape[1]):
            if steps[symbol] < window or not abs(scores[step, column]) < np.inf:
                scores[step, column] = np.nan
    return ANSWERED, len(symbols)


@kernel
def post_stop(words: NDArray, inputs: int) -> None:
    await_prepared(words)
    for column in range(len(words) - inputs, len(words)):
        words[column] = _tag(words[SERIAL], STOP)
    words[SERIAL] += 1
