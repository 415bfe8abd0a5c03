"""Two network namespaces joined by one link, as two nodes on one machine. Needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

LINK = "fp8link"
_QUEUE = "fp8queue"


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True)


@contextmanager
def two_nodes() -> Iterator[list[str]]:
    """Yields the namespaces' names. The machine's own interfaces are not touched."""
    names = [f"slow-link-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run("ip", "netns", "add", name)
            # A failure here is printed, and does not cost the results.
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=False)
        _run(
            "ip", "-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1]
        )
        for node, name in enumerate(names):
            _run("ip", "-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", LINK)
            for interface in (LINK, "lo"):
                _run("ip", "-n", name, "link", "set", interface, "up")
        yield names


def limit_rate(megabits: float) -> None:
    """From inside one namespace: limits both directions of the link together.

    gloo sends both ways at once only by luck of timing, so a limit for each would reward the lucky.
    """
    if not Path("/sys/class/net", _QUEUE).exists():
        _run("ip", "link", "add", "name", _QUEUE, "up", "type", "ifb")
        _run("tc", "qdisc", "add", "dev", LINK, "clsact")
        everything_to_the_queue = f"u32 match u32 0 0 action mirred egress redirect dev {_QUEUE}".split()
        for direction in ("ingress", "egress"):
            _run("tc", "filter", "add", "dev", LINK, direction, *everything_to_the_queue)
    # A bucket of a millisecond, so that pauses between collectives earn no credit to speak of.
    burst = max(int(megabits * 125), 4000)
    shape = ["rate", f"{megabits}mbit", "burst", str(burst), "limit", "20000000"]
    _run("tc", "qdisc", "replace", "dev", _QUEUE, "root", "tbf", *shape)


def link_bytes() -> int:
    """From inside a namespace: bytes that have crossed the link in both directions, headers included."""
    counters = Path("/sys/class/net", LINK, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
