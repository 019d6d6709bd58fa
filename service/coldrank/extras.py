"""The optional parts of an installation."""

# By extra: the packages that it adds, named as they are imported.
EXTRAS = {
    "train": ("torch", "duckdb", "onnxscript", "scipy", "matplotlib", "jinja2", "ruamel.yaml"),
    "load": ("locust",),
    "cluster": ("ray", "redis"),
    "kafka": ("confluent_kafka",),
}
