"""Rows to and from Kafka. Only the settings are loaded until more is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warptape.connectors.kafka.settings import KafkaSettings

if TYPE_CHECKING:
    from warptape.connectors.kafka.cluster import check_cluster
    from warptape.connectors.kafka.consumer import Consumer
    from warptape.connectors.kafka.sink import KafkaSink

__all__ = ["Consumer", "KafkaSettings", "KafkaSink", "check_cluster"]

_MODULES = {"Consumer": "consumer", "KafkaSink": "sink", "check_cluster": "cluster"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
