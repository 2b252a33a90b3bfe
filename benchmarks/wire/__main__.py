"""uv run --group bench python -m benchmarks.wire [CASE...]"""

import argparse
import fnmatch
import gc
import shlex
import shutil
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks import wire
from benchmarks.harness import Figure, publish
from benchmarks.wire.cases import CASES, Case
from benchmarks.wire.feed import certificate_in
from benchmarks.wire.measuring import Fact, check_equal, check_values, measure, own_account
from benchmarks.wire.subjects import FLOOR, LOOP, WARPTAPE, Subject
from benchmarks.wire.tape import Tape, tape_of
from warptape.connectors.shared_memory.address import FOLDER, SIZE_BYTES
from warptape.stream.device import gpu_obstacle


class Trial(NamedTuple):
    name: str
    kind: str
    case: Case


class Bench:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self._tls_folder = options.tls_folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._started: dict[Trial, Subject] = {}
        self._loop_lines: dict[str, list[bytes]] = {}
        self._floors: dict[object, list[Fact]] = {}
        self.figures: list[Figure] = []

    def start_in_advance(self, trials: list[Trial]) -> None:
        """But for a resident model, which would share the GPU with the cases before it."""
        has_room = shutil.disk_usage(FOLDER).free > 2 * SIZE_BYTES * len(CASES)
        floors = {trial.case.load: trial for trial in reversed(trials) if trial.kind == FLOOR}
        for trial in [*floors.values(), *(trial for trial in trials if trial.kind != FLOOR)]:
            if trial.kind == LOOP and trial.case.has_tls:
                continue  # asyncio gives a handshake only a minute
            if trial.kind != WARPTAPE or trial.case.is_job_f or (has_room and not trial.case.is_resident):
                with suppress(Exception):  # it is tried again, and reported, in its turn
                    self._started[trial] = self._start(trial)
        for trial in trials:
            self._tape(trial.case)
        for subject in self._started.values():
            subject.wait_until_started()

    def run(self, trial: Trial) -> bool:
        name, kind, case = trial
        try:
            # One measurement of the floor serves all the cases with its load.
            facts = (kind == FLOOR and self._floors.get(case.load)) or self._measure(trial)
        except Exception as error:
            print(f"{name:<16}{kind:<12} FAILED: {error}", flush=True)
            return False
        self.figures += (Figure(f"{name}, {measure}", kind, value, unit) for measure, value, unit in facts)
        shown = "; ".join(f"{measure} {value:,.1f} {unit}" for measure, value, unit in facts)
        print(f"{name:<16}{kind:<12} {shown}", flush=True)
        return True

    def _measure(self, trial: Trial) -> list[Fact]:
        name, kind, case = trial
        with closing(self._started.pop(trial, None) or self._start(trial)) as subject:
            tape = self._tape(case)
            rows = tape.trades if case.on_trades and kind == WARPTAPE else tape.events
            try:
                facts, readings = measure(subject, tape, rows, case.load.is_paced)
                if kind == FLOOR:
                    self._floors[case.load] = facts
                elif kind == LOOP:
                    self._loop_lines[name] = readings.last
                else:
                    facts += own_account(subject.report(), int(rows.sum()))
                    if not case.is_job_f:
                        check_values(readings.last)
                    elif name in self._loop_lines:
                        check_equal(readings.last, self._loop_lines[name])
            except Exception as error:
                raise wire.Failure(f"{error or type(error).__name__}\n{subject.log[-1500:]}") from error
        return facts

    def _start(self, trial: Trial) -> Subject:
        has_tls = trial.case.has_tls and trial.kind != FLOOR
        certificate = certificate_in(self._tls_folder.resolve()) if has_tls else None
        subject = Subject(trial.kind, trial.case, certificate, shlex.split(self._options.more))
        return self._stack.enter_context(closing(subject))

    def _tape(self, case: Case) -> Tape:
        return tape_of(case.load, self._options.seconds, self._options.symbols)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.wire",
        description=wire.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=["*"], help=f"names, or patterns such as 'job-f-*': {', '.join(CASES)}")
    add(
        "--seconds",
        type=float,
        default=2,
        help=f"timed, after at least {wire.WARM_UP_S} s of warm-up (default: 2)",
    )
    add("--rounds", type=int, default=3, help="of the whole list, whose medians are kept (default: 3)")
    add("--symbols", type=int, default=500, help="in the simulated market (default: 500)")
    add("--rate", type=int, help="events a second, in place of each case's own")
    add(
        "--alone", action="store_true", help="without the floor and the loop, so job F's rows are not checked"
    )
    add("--with", dest="more", default="", metavar="WORDS", help="for warptape: --with='--device auto'")
    add("--tls-folder", type=Path, help="has cert.pem and key.pem for 127.0.0.1, or openssl makes them there")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"there is no case {unknown[0]!r}; there are {', '.join(CASES)}")
    if not (
        min(options.seconds, options.rounds, options.symbols) > 0
        and (options.rate is None or options.rate > 0)
    ):
        parser.error("--seconds, --rounds, --symbols and --rate must be above 0")
    return options


def plan(options: argparse.Namespace) -> list[Trial]:
    trials = []
    for name in dict.fromkeys(name for pattern in options.cases for name in fnmatch.filter(CASES, pattern)):
        case = CASES[name]
        case = case._replace(load=case.load._replace(rate=options.rate or case.load.rate))
        if case.needs_gpu and (obstacle := gpu_obstacle()):
            print(f"{name:<16}skipped: {obstacle}")
            continue
        peers = [] if options.alone else [FLOOR, LOOP] if case.is_job_f else [FLOOR]
        trials += (Trial(name, kind, case) for kind in [*peers, WARPTAPE])
    return trials


def main() -> int:
    options = read_options()
    trials = plan(options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit leaves no subject behind
    values, failures = defaultdict(list), 0
    gc.disable()  # a collection would hold up the sender
    for _ in range(options.rounds):
        with ExitStack() as stack:
            bench = Bench(options, stack)
            if wire.SPINS:
                bench.start_in_advance(trials)
            failures += sum(not bench.run(trial) for trial in trials)
        for figure in bench.figures:
            values[figure._replace(value=0)].append(figure.value)
        medians = [figure._replace(value=statistics.median(own)) for figure, own in values.items()]
        publish("wire", medians, gpu=any(trial.case.needs_gpu for trial in trials))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
