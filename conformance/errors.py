"""The error that means "the command could not run"."""


class UsageError(Exception):
    """Bad input from the user. The command prints the message on one line and exits with status 2."""
