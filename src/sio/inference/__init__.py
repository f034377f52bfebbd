"""The one path from a question to an answer: the runner, remedies and calibration."""
