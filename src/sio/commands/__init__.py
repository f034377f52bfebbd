"""One function a command. Only these wire the rest together."""
