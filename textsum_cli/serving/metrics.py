"""The Prometheus metrics of one server."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from textsum_cli.results import Result

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self._create_counter("requests", "HTTP requests.", "path", "status")
        self._durations = Histogram(
            "textsum_request_duration_seconds",
            "The latency of requests with status 200.",
            ["path"],
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self._counters = [
            self._create_counter("documents", "Summarized documents."),
            self._create_counter("source_tokens", "Source tokens that the model read."),
            self._create_counter("summary_tokens", "Tokens of the best summaries."),
            self._create_counter("truncated_sources", "Sources that exceeded the model's limit."),
            self._create_counter("truncated_summaries", "Summaries that stopped at max_length."),
        ]

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"textsum_{name}", description, labels, registry=self.registry)

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(f"textsum_{name}", description, registry=self.registry).set_function(get_value)

    def record_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        if status == 200:
            self._durations.labels(path).observe(seconds)

    def record_result(self, result: Result) -> None:
        source, summary = result.source, result.best
        amounts = 1, len(source.ids), len(summary.ids), is_truncated(result), summary.hit_limit
        for counter, amount in zip(self._counters, amounts, strict=True):
            if amount:
                counter.inc(amount)


def is_truncated(result: Result) -> bool:
    """Return whether the model read only a prefix of the source."""
    return result.source.is_truncated or result.source.is_sentence_truncated
