"""`warptape run`."""

from typing import TYPE_CHECKING

from warptape.options import FEATURE_OPTIONS, FEED_OPTIONS, OUTPUT_OPTIONS, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings


@with_settings(*FEED_OPTIONS, *FEATURE_OPTIONS, *OUTPUT_OPTIONS)
def run(settings: "Settings") -> None:
    """Compute rows from a live feed until stopped. SIGHUP reads subscriptions and model weights again."""
    import uvloop

    from warptape.monitor import Monitor, conclude
    from warptape.service.process import serve

    monitor = Monitor(settings)
    uvloop.run(serve(monitor))
    conclude(monitor)
