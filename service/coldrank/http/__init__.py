"""HTTP, as a thin layer over `Ranker`."""
