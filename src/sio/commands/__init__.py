"""Each command is one function. Only these wire the rest of the package together."""
