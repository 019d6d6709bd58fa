"""Reading logs, fitting models and choosing features."""
