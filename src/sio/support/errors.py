"""The one exception that a user's mistake raises."""


class UserError(ValueError):
    """Something the user can fix. The message names the cause; the command line exits with 2."""
