"""Events: the one batch type that logs, feedback, the event log and the learner share, and their times and labels."""
