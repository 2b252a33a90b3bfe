"""`warptape run`."""

from typing import TYPE_CHECKING, Literal

from warptape.commands.options import FEATURE_OPTIONS, FEED_OPTIONS, OUTPUT_OPTIONS, option, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings

_ROLE = option("role", Literal["all", "ingest", "worker"], None, "This process's part of a split run.")


@with_settings(*FEED_OPTIONS, *FEATURE_OPTIONS, *OUTPUT_OPTIONS, _ROLE)
def run(settings: "Settings") -> None:
    """Compute rows from a live feed until stopped. SIGHUP reads subscriptions and model weights again."""
    import uvloop

    from warptape.monitor import conclude
    from warptape.scale.roles import open_role
    from warptape.service.process import serve
    from warptape.settings.ignored import warn_of_ignored

    warn_of_ignored(settings, "run")
    monitor, role = open_role(settings)
    uvloop.run(serve(monitor, run=role))
    conclude(monitor)
