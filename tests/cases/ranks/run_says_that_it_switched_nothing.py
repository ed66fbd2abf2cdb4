"""`safeloader run` says so if no loader ran on safeloader, as when a Ray cluster that was already up does the training."""

import subprocess
import sys
from pathlib import Path

DRIVER = """
import subprocess, sys
work = "import torch; print(type(iter(torch.utils.data.DataLoader(range(2), num_workers=1))).__module__)"
subprocess.run([sys.executable, "-E", "-c", work], check=True)  # like a process of the cluster, it lacks our PYTHONPATH
"""

if __name__ == "__main__":
    Path("driver.py").write_text(DRIVER)
    done = subprocess.run(
        [sys.executable, "-m", "safeloader", "run", "driver.py"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith("torch."), done.stdout
    assert "safeloader" in done.stderr, "torch's loader did the work, and nothing said so"
    print("OK")
