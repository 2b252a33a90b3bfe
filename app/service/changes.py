"""What may change while the service runs: subscriptions, weights and features. All go through the journal."""

import asyncio
import gc
import logging
import time
from dataclasses import replace
from typing import Any

from warptape.build import check_destinations
from warptape.connectors.feed.recorders import Recorders
from warptape.connectors.journal.entries import ModelSwap
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, ModelSpec
from warptape.monitor.status import Reload
from warptape.service.epochs import Epoch, Weights, is_defined_alike, models_of, with_weights
from warptape.service.handover import Handover
from warptape.service.switch import Switch
from warptape.service.tasks import cancel
from warptape.settings import Settings
from warptape.settings.outputs import OutputSection
from warptape.stream.models import check_swap

log = logging.getLogger(__name__)

_MODEL_FILES = {"models": {"__all__": {"file"}}}
_CAN_CHANGE: dict[str, Any] = {
    "feed": {"subscribe"},
    "feeds": {"__all__": {"subscribe"}},
    "outputs": {"__all__": _MODEL_FILES},
    **_MODEL_FILES,
}
_OF_FEATURES = {*OutputSection.model_fields, "outputs", "functions", "groups", "calendar", "bar_origin"}
"""The keys that a switch takes up."""


class Changes:
    def __init__(
        self, settings: Settings, epoch: Epoch, recorders: Recorders, handover: Handover | None
    ) -> None:
        self._settings, self._recorders, self._handover = settings, recorders, handover
        self._features, self._fingerprint = epoch.current_features, epoch.fingerprint
        self._deciding = asyncio.Lock()
        self._building: tuple[Switch, asyncio.Task[None]] | None = None
        self._outcome: Reload | None = None

    def status(self) -> Reload | None:
        if self._outcome or not self._building:
            return self._outcome
        return Reload("building", f"{self._building[0].bytes_left:,} bytes of the journal are left")

    async def apply_for_ever(self, reread: asyncio.Event) -> None:
        try:
            while await reread.wait():
                reread.clear()
                async with self._deciding:
                    await self._reread()
        finally:
            await self._abandon()

    async def _reread(self) -> None:
        """Apply what the configuration now says. If any of it is wrong, say why and change nothing."""
        switch = None
        try:
            settings, switch, swaps = await asyncio.to_thread(self._read)
            is_resubscribed = self._recorders.subscribe(settings.connections())
        except (WarptapeError, MemoryError) as error:
            if switch and not self._is_building(switch):
                await switch.close()
            return self._fail("the configuration was read again, and nothing has changed", error)
        if not self._is_building(switch):
            await self._abandon()
            self._building = (switch, asyncio.create_task(self._switch(switch))) if switch else None
        for name, onnx in swaps.items():
            self._recorders.first.record(ModelSwap(time.time_ns(), name, onnx))
        self._features = with_weights(self._features, swaps)
        changed = ["the subscriptions"] * is_resubscribed + [f"the model {name!r}" for name in swaps]
        changed += ["the features, once they are built"] * bool(switch)
        outcome = f"changed: {', '.join(changed) or 'nothing'}"
        log.info("the configuration was read again; %s", outcome)
        applied = switch.settings if switch else self._settings
        now, before = (each.model_dump(exclude=_CAN_CHANGE) for each in (settings, applied))
        if fixed := ", ".join(key for key in now if now[key] != before[key]):
            log.warning("the change to %s needs a restart", fixed)
            outcome += f"; the change to {fixed} needs a restart"
        self._outcome = None if switch else Reload("failed" if fixed else "done", outcome)

    def _read(self) -> tuple[Settings, Switch | None, Weights]:
        settings = self._settings.reread()
        kept = {key: getattr(self._settings, key) for key in Settings.model_fields.keys() - _OF_FEATURES}
        wanted = settings.model_copy(update=kept)
        features = wanted.feature_set()
        if switch := self._switch_to(wanted, features):
            return settings, switch, {}
        return settings, None, self._swaps(features)

    def _switch_to(self, settings: Settings, features: FeatureSet) -> Switch | None:
        """The one under way, if it is to these features."""
        if not self._handover or is_defined_alike(features, self._features):
            return None
        if building := self._building:
            coming = building[0].engine.features
            if features == coming and is_defined_alike(features, coming):
                return building[0]
        check_destinations(settings)
        switch = self._handover.open_switch(settings, features)
        if switch.engine.fingerprint != self._fingerprint:
            return switch
        switch.engine.close()  # they are only spelt differently
        return None

    def _swaps(self, features: FeatureSet) -> Weights:
        old, new = models_of(self._features), models_of(features)
        if list(map(_fixed_part, old)) != list(map(_fixed_part, new)):
            return {}
        swaps, on_gpu = {}, self._handover.engine.models_on_gpu if self._handover else ()
        for was, now in zip(old, new, strict=True):
            if now.onnx == was.onnx:
                continue
            if any(len({each.onnx for each in models if each.name == now.name}) > 1 for models in (old, new)):
                raise WarptapeError(f"different models are called {now.name!r}, so none can be swapped")
            check_swap(was, now, now.name in on_gpu)  # so that a bad file never reaches the journal
            swaps[now.name] = now.onnx
        return swaps

    async def _switch(self, switch: Switch) -> None:
        assert self._handover
        try:
            epoch = await self._handover.run(switch, self._deciding)
        except Exception as error:  # no fault of the new features may stop the running ones
            async with self._deciding:
                self._building = None
                self._fail("the new features are given up", error)
                await switch.close()
        else:
            self._settings, self._building = switch.settings, None
            self._features, self._fingerprint = epoch.features, epoch.fingerprint
            self._outcome = Reload("done", f"changed: the features, in epoch {epoch.name}")
            asyncio.get_running_loop().call_later(1, gc.collect)  # the old state and rings are in cycles

    def _is_building(self, switch: Switch | None) -> bool:
        return bool(self._building and self._building[0] is switch)

    async def _abandon(self) -> None:
        if building := self._building:
            await cancel(building[1])
            await building[0].close()
            self._building = None

    def _fail(self, outcome: str, error: Exception) -> None:
        reason = str(error) if isinstance(error, WarptapeError) else repr(error)
        log.error("%s: %s", outcome, reason)
        self._outcome = Reload("failed", reason)


def _fixed_part(model: ModelSpec) -> ModelSpec:
    """Without its file, or the inputs and the window that the file may give."""
    return replace(model, onnx=b"", inputs=(), window=0)
