"""The one error that generating raises by itself."""


class MaisiError(ValueError):
    """A setting, file or result that cannot be used. The message is complete enough to show alone."""


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote in ours."""
    return str(error).partition("\n")[0] or type(error).__name__
