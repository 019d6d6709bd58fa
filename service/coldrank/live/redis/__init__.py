"""The shared store, for replicas on any number of machines. It needs the `redis` package."""
