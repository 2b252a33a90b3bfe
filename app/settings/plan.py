"""The settings that the vendor's plans choose, where the user has not."""

from typing import Any

from warptape.connectors.venues import DEFAULT_VENUE
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import SECOND_NS
from warptape.settings.feed import FeedSection
from warptape.settings.feeds import by_name, check_feeds
from warptape.settings.root import Settings

_MINUTE_NS = 60 * SECOND_NS


def validate_with_plan(tree: dict[str, Any]) -> Settings:
    """`on = "plan"` leaves that key to the plan too. It is "trade" where no plan applies."""
    is_on_by_plan = tree.get("on") == "plan"
    settings = Settings.model_validate(tree | {"on": "trade"} if is_on_by_plan else tree)
    check_feeds(settings.feed, settings.feeds)
    needs_seconds = any(output.bar_ns % _MINUTE_NS for output in settings.all_outputs().values())
    chosen: dict[str, Any] = {"feed": _by_its_plan(settings.feed, needs_seconds)}
    chosen["feeds"] = {name: _by_its_plan(feed, needs_seconds) for name, feed in settings.feeds.items()}
    feeds = by_name(chosen["feed"], chosen["feeds"]).values()
    if not (plans := [plan for feed in feeds if (plan := feed.connection(0).chosen_plan())]):
        return settings
    if is_on_by_plan:
        if len(triggers := {plan.on for plan in plans}) > 1:
            raise WarptapeError(
                f"the feeds' plans would give rows on {' and on '.join(sorted(triggers))}: choose with --on"
            )
        chosen["on"] = plans[0].on
    grace_s = max(plan.grace_s or 0 for plan in plans)
    if grace_s and not needs_seconds and "grace" not in tree:
        chosen["grace"] = grace_s * SECOND_NS
    return settings.model_copy(update=chosen)


def _by_its_plan(feed: FeedSection, needs_seconds: bool) -> FeedSection:
    if feed.plan and "url" not in feed.model_fields_set:
        feed = feed.model_copy(update={"url": DEFAULT_VENUE.plans[feed.plan].url})
    if (plan := feed.connection(0).chosen_plan()) and "subscribe" not in feed.model_fields_set:
        channels = (needs_seconds and plan.channels_for_seconds) or plan.channels
        feed = feed.model_copy(update={"subscribe": tuple(f"{channel}.*" for channel in channels)})
    return feed
