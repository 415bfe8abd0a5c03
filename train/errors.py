class UserError(Exception):
    """A fault the user can mend. The command line prints its message without a traceback."""


class RunFailed(UserError):
    """Training began and cannot go on, as opposed to a request that was refused."""
