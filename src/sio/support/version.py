"""The version is kept here, and not only in the package's metadata, so that an uninstalled clone runs."""

VERSION = "0.1.0"
