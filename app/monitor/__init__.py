"""What a run shows of itself: the page, health, metrics, latest rows, the report and the summary.

monitor = Monitor(settings)
async with serving(monitor):
    pipeline = Pipeline(engine, monitor.tap(engine.schemas, sinks))
    await pipeline.start()
    monitor.watch(pipeline, feed_status)
    ...
conclude(monitor)
"""

from warptape.monitor.monitor import Monitor, serving
from warptape.monitor.status import FeedStatus, Snapshot
from warptape.monitor.summary import conclude

__all__ = ["FeedStatus", "Monitor", "Snapshot", "conclude", "serving"]
