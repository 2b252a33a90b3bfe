"""`warptape soak` against an Apache Kafka broker of its own, on this machine. Options are passed on to it.

Without options it is the 15-minute soak of docs/soak.md.
"""

import json
import subprocess
import sys
import tempfile

import psutil

from benchmarks.harness import RESULTS, Figure, publish
from support.broker import Broker
from support.command import COMMAND

# The topic would reach 10 GB. What is kept is over a minute of rows, which the reader must not fall behind.
RETENTION = {
    "log.retention.bytes": 128 << 20,
    "log.segment.bytes": 64 << 20,
    "log.retention.check.interval.ms": 10_000,
    "log.segment.delete.delay.ms": 1000,
}


class OptimisedBroker(Broker):
    """With Java's full compiler, as brokers are really run. Tests go without it, to start sooner."""

    def java(self, *arguments):
        return [word for word in super().java(*arguments) if word != "-XX:TieredStopAtLevel=1"]


def main() -> None:
    out = RESULTS / "soak"
    (out / "soak.json").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder, OptimisedBroker(folder, properties=RETENTION) as broker:
        java = psutil.Process().children()
        before_s = _cpu_s(java)
        status = subprocess.call([*COMMAND, "soak", "--kafka", broker.address, "--out", out, *sys.argv[1:]])
        broker_s = _cpu_s(java) - before_s
    if (out / "soak.json").exists():
        publish("soak", _figures(json.loads((out / "soak.json").read_text()), broker_s))
    sys.exit(status)


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _figures(results: dict, broker_s: float) -> list[Figure]:
    events, latency_us, memory_mb = results["events_sent"], results["latency_us"], results["memory_mb"]
    facts = [
        ("length", results["seconds"], "s"),
        ("events sent", events, "events"),
        ("rows read", results["rows_read"], "rows"),
        ("rows repeated", results["rows_repeated"], "rows"),
        ("rows lost", results["rows_expected"] - results["rows_read"], "rows"),
        *((f"latency, {name}", latency_us[name] / 1000, "ms") for name in ("p50", "p99", "p999", "max")),
        ("longest backlog", max((burst["clear_s"] for burst in results["bursts"]), default=0), "s"),
        ("most memory", memory_mb["peak"], "MB"),
        ("memory growth", memory_mb["growth_per_hour"] or 0, "MB/hour"),
    ]
    return [Figure(measure, "warptape", value, unit) for measure, value, unit in facts] + [
        Figure("processor time for each event", name, 1e6 * spent_s / events, "µs")
        for name, spent_s in (results["cpu_s"] | {"broker": broker_s}).items()
    ]


if __name__ == "__main__":
    main()
