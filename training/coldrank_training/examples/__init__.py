"""From a log's events to the rows that a model learns from, each with the features that a server would give it."""
