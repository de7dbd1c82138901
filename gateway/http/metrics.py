"""What the gateway tells Prometheus. No label holds anything that a client chose."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rolltap.traces.types import Call

_SECONDS = (0.005, 0.02, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, in_flight: Callable[[], int], episodes: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("rolltap_calls_in_flight", "Requests being read or answered", registry=registry).set_function(in_flight)
        Gauge("rolltap_episodes_in_memory", "Episodes held in memory", registry=registry).set_function(episodes)
        self._requests = Counter("rolltap_requests", "Model requests, by outcome", ["outcome"], registry=registry)
        self._chains = Counter("rolltap_new_chains", "Calls that began a chain", ["reason"], registry=registry)
        self._malformed = Counter("rolltap_malformed_calls", "Replies with a broken tool call", registry=registry)
        tokens = Counter("rolltap_tokens", "Tokens of delivered calls", ["kind"], registry=registry)
        self._prompt = tokens.labels("prompt")
        self._sampled = tokens.labels("sampled")
        self._whole = Histogram("rolltap_call_seconds", "Time to a whole reply", buckets=_SECONDS, registry=registry)
        self.first_token = Histogram(
            "rolltap_first_token_seconds", "Time to a stream's first token", buckets=_SECONDS, registry=registry
        )

    def ended(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def delivered(self, calls: Sequence[Call], seconds: float) -> None:
        self.ended("delivered")
        self._whole.observe(seconds)
        self._prompt.inc(calls[0].prompt_tokens)
        for call in calls:
            self._sampled.inc(call.completion_tokens)
            if call.new_chain:
                self._chains.labels(call.new_chain).inc()
            if call.malformed:
                self._malformed.inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def merged_metrics(texts: Sequence[str]) -> bytes:
    """Join the workers' metrics into one page, on which each sample has the label `worker`."""
    merged: dict[str, Metric] = {}
    for worker, text in enumerate(texts):
        for family in text_string_to_metric_families(text):
            into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                into.add_sample(sample.name, sample.labels | {"worker": str(worker)}, sample.value)
    registry = CollectorRegistry()
    registry.register(_Collected(list(merged.values())))
    return generate_latest(registry)
