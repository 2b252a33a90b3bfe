"""The exceptions that users are meant to see."""


class WarptapeError(Exception):
    """A fault in the user's input, settings or surroundings. The message names the cause."""


class NoRoom(WarptapeError):
    """A configuration needs more memory than there is. The message gives the size."""
