"""The study of classification from a few examples and a pool of unlabelled rows."""
