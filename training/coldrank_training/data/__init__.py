"""From files to the rows that a model is trained on. Nothing here needs torch."""
