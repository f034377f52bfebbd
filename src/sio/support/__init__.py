"""What any part may need: errors, seeds, settings, files, progress and processes."""
