"""Learning from feedback as it arrives."""
