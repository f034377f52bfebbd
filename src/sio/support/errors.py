"""What a user's mistake raises."""


class UserError(ValueError):
    """Something the user can fix. The message names the cause; the command line exits with 2."""


class InvalidRow(UserError):
    """A row that cannot be used, though the others may be. The message names its place."""
