"""This module defines the errors that a user can fix, which are shown as a message and not as a traceback."""


class UserError(ValueError):
    """Something the user can fix. The message names the cause; the command line exits with 2."""


class InvalidRow(UserError):
    """A row that cannot be used, though the others may be. The message names its place."""
