"""The three views of one model, shared-prefix scoring, and export."""
