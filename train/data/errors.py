"""The one error that bad data raises."""


class DataError(Exception):
    """A fault in the user's data or its settings. The message is complete without a traceback."""
