"""Installs netapix from a wheel and from a git URL, with no extras, and runs the demo outside the checkout."""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

with tempfile.TemporaryDirectory() as scratch:
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ROOT], check=True
    )
    (wheel,) = Path(scratch).glob("*.whl")
    assert {"netapix/py.typed", "netapix/backends/gpu/kernels.cu"} <= set(zipfile.ZipFile(wheel).namelist())
    for name, source in (("wheel", wheel), ("git", f"git+{ROOT.as_uri()}")):
        home = Path(scratch, name)
        venv.create(home, with_pip=True)
        programs = home / ("Scripts" if os.name == "nt" else "bin")
        subprocess.run([programs / "pip", "install", "--quiet", source], check=True)
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "NETAPIX_CACHE": str(home / "cache")
        }
        subprocess.run([programs / "netapix", "demo"], cwd=home, env=environment, check=True, stdout=subprocess.DEVNULL)
        assert (home / "demo/loss.png").stat().st_size > 10_000
        size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file() and "site-packages" in path.parts)
        print(f"From {name}: the demo runs; {size / 2**20:.0f} MiB installed with all dependencies.")
