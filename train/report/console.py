"""Where the trainer's log goes. Ranks other than 0 stay quiet."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Control codes but tab and newline; line separators; bidirectional overrides; a path's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Names and data come from anywhere, and a terminal would obey the codes in them."""
    return _UNPRINTABLE.sub(lambda code: ascii(code[0])[1:-1], str(text))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Only a record's first line begins at the margin, so that no name can pose as a record."""
        return re.sub(r"\n(?! )", "\n  ", printable(super().format(record)))


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The console has the same line, and a full disk should not add a traceback to each."""


class _Console(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The terminal or the pipe may be gone, and train.log has the same line."""

    def close(self) -> None:
        try:
            self.flush()
        except OSError:  # Python would try again as it exits, and turn any status into 120.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        super().close()


@contextmanager
def logging_to(path: Path | None, rank: int) -> Iterator[None]:
    """Adds a file, or the console for None, for the length of the block."""
    handler: logging.Handler = logging.NullHandler()
    if rank == 0:
        handler = _LogFile(path, encoding="utf-8") if path else _Console(sys.stdout)
        handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%F %T" if path else "%T"))
    logger = logging.getLogger(__name__.partition(".")[0])
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        with suppress(OSError):  # On a full disk, this would hide the error that matters.
            handler.close()
