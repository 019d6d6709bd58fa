"""Feedback from Kafka. Only `source.py` needs the confluent-kafka package."""
