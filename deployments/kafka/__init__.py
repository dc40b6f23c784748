"""The deployment that answers Kafka records."""
