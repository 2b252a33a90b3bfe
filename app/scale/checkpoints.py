"""One partition's checkpoints, in a folder that all workers share.

Each is `GENERATION/OFFSET.npz`, by the group's generation, and the greatest counts. So a worker that
has lost the partition without knowing it can neither overwrite nor outrank its successor's.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warptape.stream.checkpoint import Arrays, CheckpointStore, Place


class PartitionCheckpoints(CheckpointStore):
    def __init__(self, state_folder: Path, topic: str, partition: int) -> None:
        super().__init__(state_folder / "partitions" / f"{topic}-{partition}", "{:010d}/{:020d}.npz")

    def load(self) -> tuple[dict[str, Any], Arrays] | None:
        return self.read_first(reversed(self.places()))

    def save(self, place: Place, description: Mapping[str, Any], arrays: Arrays) -> list[Place]:
        """Return the others that are now spare, to `delete` if the partition is still this generation's.

        Greater generations are among them, since a group that Kafka has forgotten counts from 1 again.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        self.write(place, description, arrays)
        others = [other for other in self.places() if other != place]
        fallback = max((other for other in others if other < place), default=None)
        return [other for other in others if other != fallback]
