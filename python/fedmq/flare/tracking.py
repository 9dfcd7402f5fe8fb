"""FLARE's metric writers. Numbers join the next result's metrics; the rest is dropped."""

from collections.abc import Mapping
from typing import Any

from .api import log
from .types import AnalyticsDataType


class SummaryWriter:
    def add_scalar(self, tag: str, scalar: float, global_step: int | None = None, **_: Any) -> None:
        log(tag, scalar, AnalyticsDataType.SCALAR)

    def add_scalars(
        self, tag: str, scalars: Mapping[str, float], global_step: int | None = None, **_: Any
    ) -> None:
        log(tag, scalars, AnalyticsDataType.SCALARS)

    def flush(self) -> None:
        """Does nothing: metrics are sent by send()."""


class WandBWriter:
    def log(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        log("", metrics, AnalyticsDataType.METRICS)


class MLflowWriter:
    def log_metric(self, key: str, value: float, step: int | None = None) -> None:
        log(key, value, AnalyticsDataType.METRIC)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        log("", metrics, AnalyticsDataType.METRICS)

    def _discard(self, *_: Any, **__: Any) -> None:
        """The broker keeps numbers only."""

    log_param = log_params = log_text = set_tag = set_tags = _discard
