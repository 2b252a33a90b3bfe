"""From settings to sinks."""

from collections.abc import Callable, Sequence
from pathlib import Path

from warptape.connectors.shared_memory.address import Address, is_shared_memory
from warptape.connectors.sinks import open_file_sink
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.schema import RowSchema
from warptape.settings import Settings
from warptape.settings.outputs import NO_FILE, STDOUT
from warptape.stream.edges import Sink


def open_sinks(
    settings: Settings,
    schemas: Sequence[RowSchema],
    epoch: str,
    open_file: Callable[[str, RowSchema], Sink] = open_file_sink,
) -> dict[str, list[Sink]]:
    """Each output's file or ring, and its Kafka topic, by output name, for a `Pipeline` to start."""
    outputs = settings.all_outputs()
    sinks: dict[str, list[Sink]] = {schema.name: [] for schema in schemas}
    for schema in schemas:
        output = outputs[schema.name]
        if is_shared_memory(output.out):
            from warptape.connectors.shared_memory.sink import SharedMemorySink

            sinks[schema.name].append(SharedMemorySink(Address.parse(output.out), schema, epoch))
        elif output.out != NO_FILE:
            sinks[schema.name].append(open_file(output.out, schema))
        if settings.kafka.address:
            from warptape.connectors.kafka import KafkaSink

            sink = KafkaSink(settings.kafka.connection(), output.topic, output.format, schema, epoch)
            sinks[schema.name].append(sink)
    return sinks


def check_destinations(settings: Settings, inputs: Sequence[Path] = ()) -> None:
    """Before any work is done, refuse what would overwrite an input, mix outputs or fail at the end."""
    targets = [
        (f"the output {name!r}", output.out)
        for name, output in settings.all_outputs().items()
        if output.out != NO_FILE
    ]
    if settings.kafka.address:
        settings.kafka.connection()
    if settings.report:
        targets.append(("the report", str(settings.report)))
        if settings.report.is_dir() or not settings.report.parent.is_dir():
            raise WarptapeError(
                f"cannot write the report {settings.report}: name a file in an existing folder"
            )
    users = {_identity(path): "an input" for given in inputs for path in (given, *given.rglob("*"))}
    for user, target in targets:
        path = Address.parse(target).path if is_shared_memory(target) else Path(target)
        identity = STDOUT if target == STDOUT else _identity(path)
        if users.setdefault(identity, user) != user:
            name = "stdout" if target == STDOUT else target
            raise WarptapeError(f"{name} is both {users[identity]} and {user}: give each its own file")


def _identity(path: Path) -> object:
    """Equal for two names of one file, links included."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
