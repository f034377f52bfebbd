"""The study of tasks where the model writes its answer."""
