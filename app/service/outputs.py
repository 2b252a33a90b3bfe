"""The outputs of an engine that has yet to give rows."""

from warptape.build import open_sinks
from warptape.kernels.features.spec import FeatureSet
from warptape.monitor import Monitor
from warptape.service.epochs import Epoch
from warptape.service.role import AllInOne
from warptape.settings import Settings
from warptape.settings.outputs import OutputSection
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.protocols import SinkWithKernels
from warptape.stream.rejects import Rejects


def open_live_engine(
    settings: Settings, features: FeatureSet, instruments: Instruments, rejects: Rejects
) -> Engine:
    return AllInOne(Monitor(settings)).open_processor(features, instruments, rejects)


def compile_ahead(settings: Settings, engine: Engine) -> None:
    """All that going live would have to compile for this engine and its sinks. Nothing is opened."""
    engine.direct  # noqa: B018
    for sinks in open_sinks(settings, engine.schemas, "").values():
        for sink in sinks:
            if isinstance(sink, SinkWithKernels):
                sink.compile_kernels()


def settings_for(epoch: Epoch, settings: Settings) -> Settings:
    """An output's rows go where the settings now say; or, if they no longer name it, where they went."""
    named, features = settings.all_outputs(), epoch.features
    outputs = {
        output.name: (
            named.get(output.name) or OutputSection.model_validate(epoch.destinations.get(output.name, {}))
        ).model_copy(update={"bar": output.bar_rule or output.bar_ns})
        for output in features.outputs
    }
    timing = {"grace": features.grace_ns, "calendar": features.calendar, "bar_origin": features.bar_origin}
    return settings.model_copy(update={"features": {}, "models": {}, "outputs": outputs, **timing})
