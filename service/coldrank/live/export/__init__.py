"""`events export`: the event log as a log that `train` reads."""
