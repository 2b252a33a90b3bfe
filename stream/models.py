"""Connects a scorer to the instruments that it serves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.stream.instruments import Instruments

NOT_SCORED = -1


def read_model(path: Path) -> bytes:
    """A model in one piece, even if its weights lie in a second file, as PyTorch now leaves them."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        data = path.read_bytes()
        model = onnx.load_model_from_string(data)
        if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            onnx.load_external_data_for_model(model, str(path.parent))
            return bytes(model.SerializeToString())
    except DecodeError:
        raise WarptapeError(f"cannot read the model {path}: it is not an ONNX file") from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise WarptapeError(f"cannot read the model {path}: {getattr(error, 'strerror', error)}") from None
    return data


class Model:
    def __init__(self, spec: ModelSpec, instruments: Instruments, device: Literal["cpu", "gpu"]) -> None:
        from warptape.kernels.lstm.scorer import open_scorer  # ONNX is slow to import

        self.scorer = open_scorer(spec, device)
        self._symbols = None if spec.symbols is None else set(spec.symbols)
        self._instruments = instruments
        self._places = np.zeros(0, np.int32)
        """The scorer's number for each slot, which counts only the instruments that it scores."""

    def __call__(
        self, slots: NDArray[np.int32], boundaries: NDArray[np.int32], inputs: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """The scores of each step, then the version of the weights that gave them."""
        places = self._places_of(slots)
        scored = slice(None) if self._symbols is None else np.flatnonzero(places != NOT_SCORED)
        results = np.full((len(slots), self.scorer.outputs + 1), np.nan)
        if len(places := places[scored]):
            results[scored, :-1] = self.scorer.score(places, inputs[scored])
            results[scored, -1] = self.scorer.version
        return results

    def absent_symbols(self) -> list[str]:
        return sorted((self._symbols or set()) - {symbol for symbol, _ in self._instruments.names})

    def forget(self, slot: int) -> None:
        place = int(self._places_of(np.array([slot]))[0])
        if place != NOT_SCORED:
            self.scorer.forget(place)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        return dict(self.scorer.snapshot())

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.scorer.restore(arrays)

    def _places_of(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
        if new_names := self._instruments.names[len(self._places) :]:
            is_scored = np.array(
                [self._symbols is None or symbol in self._symbols for symbol, _ in new_names]
            )
            numbers = self._places.max(initial=NOT_SCORED) + np.cumsum(is_scored)
            self._places = np.append(self._places, np.where(is_scored, numbers, NOT_SCORED)).astype(np.int32)
        return self._places[slots]
