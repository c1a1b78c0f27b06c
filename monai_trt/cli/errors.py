"""How a command fails."""


class CommandError(Exception):
    """Ends the command with this message and no traceback."""
