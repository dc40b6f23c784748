"""A one-node Apache Kafka from Apache's Maven artifacts. As a program, it runs one on 127.0.0.1:9092."""

import base64
import hashlib
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from devtools.paths import CACHE
from devtools.processes import is_listening, wait_until
from graph.configs import free_port

_POM = Path(__file__).with_name("pom.xml")


class BrokerUnavailable(Exception):
    pass


def class_path() -> str:
    """Fetches the jars on first use."""
    jars = CACHE / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]}"
    if missing := [
        tool for tool in (["java"] if jars.exists() else ["java", "mvn"]) if not shutil.which(tool)
    ]:
        raise BrokerUnavailable(
            f"Apache Kafka needs Java 17 or later and Maven; not found: {', '.join(missing)}"
        )
    if not jars.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = tempfile.mkdtemp(dir=CACHE)
        fetch = [
            "mvn",
            "-B",
            "-q",
            "-f",
            str(_POM),
            "dependency:copy-dependencies",
            f"-DoutputDirectory={partial}",
        ]
        if (result := subprocess.run(fetch, capture_output=True, text=True)).returncode:
            shutil.rmtree(partial)
            raise BrokerUnavailable(f"Maven could not fetch Apache Kafka:\n{result.stdout[-2000:]}")
        Path(partial).rename(jars)
    return f"{jars}/*"


class Broker:
    def __init__(
        self, folder: Path, port: int | None = None, properties: Mapping[str, object] | None = None
    ) -> None:
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log = folder / "broker.log"
        self._config = folder / "server.properties"
        self._java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", class_path()]
        self._java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        controller = f"127.0.0.1:{free_port()}"
        settings: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "log.dirs": folder / "data",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 2**23,
        }
        for key, value in (properties or {}).items():
            settings[key] = f"{settings[key]},{value}" if key == "listeners" else value
        self._config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        storage = [
            "kafka.tools.StorageTool",
            "format",
            f"--cluster-id={cluster_id}",
            "--config",
            str(self._config),
        ]
        if (result := subprocess.run([*self._java, *storage], capture_output=True, text=True)).returncode:
            raise BrokerUnavailable(f"Kafka could not format its folder:\n{result.stderr[-2000:]}")

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._java, "kafka.Kafka", str(self._config)], stdout=log, stderr=log
            )
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port), "Kafka to start")
        if self.process.poll() is not None:
            raise BrokerUnavailable(f"Kafka did not start:\n{self.log.read_text()[-2000:]}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def main() -> None:
    if is_listening(9092):
        sys.exit("Something already listens on 127.0.0.1:9092")
    with tempfile.TemporaryDirectory(prefix="headrace-kafka-") as folder:
        try:
            broker = Broker(Path(folder), 9092)
            broker.start()
        except BrokerUnavailable as error:
            sys.exit(str(error))
        print(f"Apache Kafka is on {broker.address}; its log is {broker.log}.", flush=True)
        print("Ctrl-C stops it and deletes its data.", flush=True)
        try:
            sys.exit(broker.process.wait())
        except KeyboardInterrupt:
            broker.stop()


if __name__ == "__main__":
    main()
