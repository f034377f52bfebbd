"""Many sequences as one prefix tree: its attention, and scoring with it."""
