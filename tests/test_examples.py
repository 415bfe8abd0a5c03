import re
import subprocess
import sys
from pathlib import Path


def test_the_fsdp_script_learns():
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    script = Path(__file__).parents[1] / "examples" / "fsdp_script.py"
    output = subprocess.check_output([sys.executable, *torchrun, script], text=True, timeout=240)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.1 * first
