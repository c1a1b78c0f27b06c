"""How a bundle is refused."""


class BundleError(Exception):
    """A config or a flag is wrong. The message says all that the user needs."""
