"""The served model on disk."""
