"""Applies a remedy to live requests. `client` and `proxy` are two ways in to the one core in `answering`."""
