"""Sliding windows on the resident kernel, host to host, beside an empty round trip and cuDNN. Needs torch.

Each instance is a model with its own kernel and host thread, in a closed loop: these are service times.
"""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numba
import numpy as np
import torch

from benchmarks.common.lstm_models import SHAPES, network_of, torch_twin
from benchmarks.harness import Figure, publish
from warptape.kernels.models.gpu.launching import address, mapped
from warptape.kernels.models.recurrent.gpu import mailbox
from warptape.kernels.models.recurrent.gpu.program import current_card
from warptape.kernels.models.recurrent.gpu.resident import ResidentBackend
from warptape.kernels.models.recurrent.gpu.source import NetworkLayout
from warptape.kernels.models.recurrent.runs import SLIDING

INSTANCES = {"small": (1, 2, 4, 8, 16), "medium": (1, 2, 4, 8, 16), "large": (1,)}
REQUESTS = {"small": 20_000, "medium": 5_000, "large": 1_000}
ECHO = """
extern "C" __global__ void echo(volatile long long *answer, volatile long long *request, int count) {
  for (const long long start = clock64(); count && clock64() - start < 20000000000;) {
    const long long word = *request;
    if (word >> 40 == %d - count) *answer = word, count--;
  }
}"""

clock_gettime = ctypes.CDLL(None).clock_gettime
clock_gettime.argtypes = [ctypes.c_int, ctypes.c_void_p]


@numba.njit(nogil=True)
def timed_requests(words, inputs, scores, times):
    """For each request: when it was sent, answered, and prepared beyond, as seconds and nanoseconds."""
    mailbox.await_prepared(words, mailbox.SPINS_MAX)
    for request in range(len(times)):
        clock_gettime(time.CLOCK_MONOTONIC, times[request, 0].ctypes.data)
        mailbox.post(words, 0, inputs[request % len(inputs)])
        if mailbox.collect(words, 0, scores, mailbox.SPINS_MAX) != mailbox.ANSWERED:
            raise RuntimeError("the kernel stopped")
        clock_gettime(time.CLOCK_MONOTONIC, times[request, 1].ctypes.data)
        mailbox.await_prepared(words, mailbox.SPINS_MAX)
        clock_gettime(time.CLOCK_MONOTONIC, times[request, 2].ctypes.data)


def closed_loop(words, inputs, count):
    """Microseconds to each answer and to the end of each whole step, and the last score."""
    times, scores = np.zeros((count, 3, 2), np.int64), np.zeros(1, np.float32)
    timed_requests(words, inputs, scores, times)
    nanoseconds = times[count // 20 :] @ [10**9, 1]
    return *((nanoseconds[:, 1:] - nanoseconds[:, :1]).T / 1000), scores[0]


def spread(measure, subject, microseconds):
    for name, value in zip(("p50", "p99", "max"), np.percentile(microseconds, [50, 99, 100]), strict=True):
        yield Figure(f"{measure}, {name}", subject, value, "us")


def timed_calls(call, count, pause_seconds=0.0):
    microseconds = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        microseconds.append((time.perf_counter() - start) * 1e6)
        while time.perf_counter() < start + pause_seconds:
            pass
    return microseconds[count // 20 :]


def empty_round_trip(count=20_000):
    words, inputs = mapped(mailbox.request_start(1) + 1, np.int64), np.zeros((1, 1))
    words[[mailbox.SERIAL, mailbox.PREPARED, mailbox.REQUEST]] = 1, 2**62, len(words) - 1
    timed_requests(words, inputs, np.zeros(1, np.float32), np.zeros((0, 3, 2), np.int64))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arguments = address(words[mailbox.ANSWER :]), address(words[-1:]), np.int32(count)
        cupy.RawKernel(ECHO % (count + 1), "echo")((1,), (1,), arguments)
        yield from spread("empty round trip", "one word each way", closed_loop(words, inputs, count)[0])
        stream.synchronize()


def resident(shape, precision, instances, inputs, exact):
    layout = NetworkLayout(network_of(shape), len(inputs), precision, current_card())
    symbol = np.zeros(1, np.int32)
    backends = [ResidentBackend(layout, SLIDING) for _ in range(max(instances))]
    for backend in backends:
        backend.score(symbol, inputs[:1])
        backend.close()
    requests = REQUESTS[shape] // len(inputs) * len(inputs)

    def serve(backend):
        backend.kernel.start()
        return closed_loop(backend.kernel.words, inputs, requests)

    for count in instances:
        with ThreadPoolExecutor(count) as threads:
            last_step, whole_step, scores = zip(*threads.map(serve, backends[:count]), strict=True)
        for backend in backends:
            backend.close()
        subject = f"warptape {precision}, {count} instances"
        yield from spread(f"{shape}: last step", subject, np.concatenate(last_step))
        yield from spread(f"{shape}: whole step", subject, np.concatenate(whole_step))
        yield Figure(
            f"{shape}: error against float64", subject, np.abs(np.array(scores, float) - exact).max(), ""
        )
    calls = timed_calls(lambda: backends[0].score(symbol, inputs[:1]), 400, 2e-6 * np.median(whole_step))
    yield from spread(f"{shape}: last step, called from Python", f"warptape {precision}", calls)
    backends[0].close()


def cudnn(shape, inputs):
    model, window = torch_twin(shape, torch.float32), torch.tensor(inputs[:, None]).float().pin_memory()
    calls = timed_calls(lambda: model(window.cuda(non_blocking=True)).cpu(), 100)
    yield from spread(f"{shape}: one window", "cuDNN fp32", calls)


def measure():
    yield from empty_round_trip()
    for shape, (width, _, window) in SHAPES.items():
        inputs = np.random.default_rng(0).normal(size=(window, width))
        exact = torch_twin(shape, torch.float64)(torch.tensor(inputs[:, None]).cuda()).item()
        yield from cudnn(shape, inputs)
        yield from resident(shape, "fp32", INSTANCES[shape], inputs, exact)
        yield from resident(shape, "fp16", (1,), inputs, exact)


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # a hardware queue for each instance
    publish("lstm_latency", measure(), gpu=True)
