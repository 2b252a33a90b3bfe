"""One partition's checkpoints, in a folder that all workers share.

Each is `GENERATION/OFFSET.npz`, by the group's generation, and the greatest counts. So a worker that
has lost the partition without knowing it can neither overwrite nor outrank its successor's.
"""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warptape.stream.checkpoint import Arrays, DamagedCheckpoint, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)


class PartitionCheckpoints:
    def __init__(self, state_folder: Path, topic: str, partition: int) -> None:
        self.folder = state_folder / "partitions" / f"{topic}-{partition}"

    def paths(self) -> list[Path]:
        """From oldest to newest."""
        return sorted(self.folder.glob(f"{'[0-9]' * 10}/{'[0-9]' * 20}.npz"))

    def load(self) -> tuple[dict[str, Any], Arrays] | None:
        for path in reversed(self.paths()):
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint as error:
                log.warning("%s, and is passed over", error)
        return None

    def save(
        self, generation: int, offset: int, description: Mapping[str, Any], arrays: Arrays
    ) -> list[Path]:
        """Return the others that are now spare, to `delete` if the partition is still this generation's.

        Greater generations are among them, since a group that Kafka has forgotten counts from 1 again.
        """
        path = self.folder / f"{generation:010d}" / f"{offset:020d}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, description, arrays)
        others = [other for other in self.paths() if other != path]
        fallback = max((other for other in others if other < path), default=None)
        return [other for other in others if other != fallback]

    def delete(self, paths: list[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
            if not any(path.parent.glob("*.npz")):
                shutil.rmtree(path.parent, ignore_errors=True)
