"""What changes while a model is served: items, users, feedback, and the model's version."""
