"""Scores single rows on the GPU. Rows from the host are laid out as ports, which a kernel reads in place."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.gpu import constants
from warptape.kernels.models.scoring import NOT_SCORED, DevicePorts
from warptape.kernels.native.addresses import Fields, address_of

if TYPE_CHECKING:
    from warptape.kernels.gpu.cuda import Cuda

STEPS = ("ports", "rows", "columns", "width", "count", "version")
"""The fields of `Steps` in rows.cu."""
THREADS = 128
PART_BYTES = 4 << 20
"""Of the host's rows in one launch. The next part is copied while the GPU scores this one."""


class GpuRowScorer(FileScorer):
    """A swap compiles nothing and frees no pinned memory, as either would wait for a resident kernel."""

    SOURCE: ClassVar[Traversable]
    """It has the kernel `score_rows`, which gets a block for each step, up to `BLOCKS_MAX`."""
    DEFINITIONS: ClassVar[str] = ""
    BATCH: ClassVar[np.dtype]
    """The kernel's argument, which begins with `STEPS`."""
    BLOCKS_MAX: ClassVar[int] = 2**31 - 1

    def __init__(self, spec: ModelSpec, outputs: int, cuda: "Cuda") -> None:
        self._cuda, self._inputs = cuda, len(spec.inputs)
        self._find_kernel = cuda.compile(self.kernel_source(self._inputs, outputs))  # which keeps it loaded
        self._kernel = self._find_kernel("score_rows")
        width = self._inputs + outputs + 1
        part_rows = PART_BYTES // (8 * width)
        self._parts = self._mapped(2 * part_rows * width, np.float64).reshape(2, part_rows, width)
        self._rows = self._mapped(part_rows, np.int32)
        self._all_rows = self._uploaded(np.arange(part_rows, dtype=np.int32))
        self._all_columns = self._uploaded(np.arange(width, dtype=np.int32))
        self._port_columns: dict[tuple[int, ...], Any] = {}
        self._batch = Fields(self.BATCH)
        super().__init__(spec, outputs)
        self.score(np.zeros(1, np.int32), np.zeros((1, self._inputs)))  # the first launch is slow

    @classmethod
    def kernel_source(cls, inputs: int, outputs: int) -> str:
        sizes = constants({"INPUTS": inputs, "OUTPUTS": outputs, "THREADS": THREADS})
        return sizes + cls.DEFINITIONS + (files(__package__) / "rows.cu").read_text() + cls.SOURCE.read_text()

    def score(self, instruments: Ints32, inputs: Floats) -> Floats:
        if inputs.shape != (len(instruments), self._inputs):
            raise ValueError(f"{len(instruments)} steps cannot have inputs of shape {inputs.shape}")
        scores = np.empty((len(inputs), self.outputs))
        _, part_rows, width = self._parts.shape
        in_flight = self._parts[1, :0]
        # The last round copies and launches nothing, and only collects.
        for number, start in enumerate([*range(0, len(inputs), part_rows), len(inputs)]):
            given = inputs[start : start + part_rows]
            part = self._parts[number % 2, : len(given)]
            part[:, : self._inputs] = given
            self._cuda.wait()
            if len(part):
                self._launch(address_of(part), width, self._all_rows, self._all_columns, len(part))
            scores[start - len(in_flight) : start] = in_flight[:, self._inputs : -1]
            in_flight = part
        return scores

    def score_ports(self, ports: DevicePorts, instruments: Ints32) -> None:
        if ports.columns not in self._port_columns:
            self._port_columns[ports.columns] = self._uploaded(np.array(ports.columns, np.int32))
        rows = np.where(instruments == NOT_SCORED, ~ports.rows, ports.rows)
        for start in range(0, len(rows), len(self._rows)):
            own = rows[start : start + len(self._rows)]
            self._rows[: len(own)] = own
            self._launch(ports.address, ports.width, self._rows, self._port_columns[ports.columns], len(own))
            self._cuda.wait()

    def _launch(self, ports: int, width: int, rows: Any, columns: Any, count: int) -> None:
        address = self._cuda.address
        self._batch.update(ports=ports, width=width, rows=address(rows), columns=address(columns))
        self._batch.update(count=count, version=self.version)
        self._cuda.launch(self._kernel, (min(count, self.BLOCKS_MAX),), THREADS, self._batch.record)

    def _upload_model(self, **arrays: NDArray[Any]) -> None:
        """Each is named after the field of `BATCH` that points to it."""
        self._model = {name: self._uploaded(np.ascontiguousarray(array)) for name, array in arrays.items()}
        self._batch.update(**{name: self._cuda.address(twin) for name, twin in self._model.items()})

    def _mapped(self, count: int, dtype: type) -> NDArray[Any]:
        return self._cuda.host_memory(count * np.dtype(dtype).itemsize, is_unified=False).view(dtype)

    def _uploaded(self, array: NDArray[Any]) -> Any:
        twin = self._cuda.device_array(array.nbytes, np.uint8)
        self._cuda.copy(self._cuda.address(twin), address_of(array), array.nbytes)
        self._cuda.wait()
        return twin
