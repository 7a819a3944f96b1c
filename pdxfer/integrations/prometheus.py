"""Exports roles and caches to Prometheus. docs/observability.md lists the metrics."""

from weakref import WeakKeyDictionary

from pdxfer.errors import InvalidArgument, Unsupported
from pdxfer.integrations._readings import FAMILIES, Source, readings

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ImportError as error:
    raise Unsupported("Metrics need prometheus-client: pip install 'pdxfer[metrics]'.") from error

__all__ = ["register"]

_OWN_LABELS = {"le"}.union(*(family.labels for family in FAMILIES.values()))
_COLLECTORS = WeakKeyDictionary[CollectorRegistry, "_Collector"]()


def register(*sources: Source, registry: CollectorRegistry = REGISTRY, **labels: str) -> None:
    """Exports roles and caches for as long as they exist. They are read only at a scrape.

    `labels` go on each of their samples, and tell two sources of one kind apart. Of two with
    the same labels, the later replaces the earlier.
    """
    for source in sources:
        if not isinstance(source, Source):
            raise InvalidArgument(f"register() takes roles and caches, not {source!r:.80}.")
    if taken := sorted(_OWN_LABELS & set(labels)):
        raise InvalidArgument(f"pdxfer sets the label {taken[0]!r} itself. Choose another name.")
    if registry not in _COLLECTORS:
        registry.register(_COLLECTORS.setdefault(registry, _Collector()))
    known, labels = _COLLECTORS[registry].sources, {k: str(v) for k, v in labels.items()}
    for source in sources:
        for other, its_labels in list(known.items()):
            if type(other) is type(source) and its_labels == labels:
                del known[other]  # as after a restart: one series cannot have two sources
        known[source] = labels


class _Collector(Collector):
    """One for each registry, since a family may appear only once in a scrape."""

    def __init__(self) -> None:
        self.sources = WeakKeyDictionary[Source, dict[str, str]]()

    def collect(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        for source, constant in list(self.sources.items()):
            for key, values, value in readings(source):
                family, name = FAMILIES[key], f"pdxfer_{key}"
                metric = metrics.setdefault(key, Metric(name, family.help, family.kind))
                labels = constant | dict(zip(family.labels, values, strict=True))
                if isinstance(value, int):
                    suffix = "_total" if family.kind == "counter" else ""
                    metric.add_sample(name + suffix, labels, value)
                    continue
                for bound, count in value["buckets"].items():
                    limit = floatToGoString(bound)  # type: ignore[no-untyped-call]
                    metric.add_sample(f"{name}_bucket", labels | {"le": limit}, count)
                metric.add_sample(f"{name}_count", labels, value["count"])
                metric.add_sample(f"{name}_sum", labels, value["seconds"])
        return list(metrics.values())
