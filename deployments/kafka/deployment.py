"""The KafkaIngest deployment. Each replica is one member of the consumer group."""

from ray.util.metrics import Gauge

from deployments.kafka.answering import Answerer
from deployments.kafka.ingest import Ingest
from deployments.shared.messages import Priority
from deployments.shared.pipeline import Pipeline, Wiring
from deployments.shared.settings import KafkaSettings


class KafkaIngest:
    async def __init__(self, wiring: Wiring, settings: KafkaSettings) -> None:  # type: ignore[misc]
        self._ingest = Ingest(Answerer(Pipeline(wiring, Priority.KAFKA), settings), settings)
        self._lag = Gauge("headrace_kafka_lag", "Records of this replica's partitions not yet answered.")

    async def status(self) -> dict[str, object]:
        ingest = self._ingest
        return {"lag": ingest.lag, "partitions": ingest.num_partitions, "problem": ingest.problem}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        self._lag.set(self._ingest.lag)
        return {"lag": self._ingest.lag, "partitions": self._ingest.num_partitions}

    async def check_health(self) -> None:
        """A broker that is away is no reason to restart."""
        if not self._ingest.is_alive:
            raise RuntimeError("The Kafka thread has stopped")

    async def __del__(self) -> None:
        await self._ingest.stop()
