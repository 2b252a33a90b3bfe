"""The one exception that users are meant to see."""


class WarptapeError(Exception):
    """A fault in the user's input, settings or surroundings. The message names the cause."""
