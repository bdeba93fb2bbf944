"""The one error type that commands show to users without a traceback."""


class UserError(Exception):
    """Something the user can fix. The message is one line that names the cause and the remedy."""
