"""The gate on real servers: stock against a build, then against the same build slowed down.

python benchmarks/gate_servers.py STOCK_SERVER BUILT_SERVER [--speed 0.6] [--only slowed] [-- GATE_OPTIONS]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

THROTTLE = "--throttle"
_PERIOD_SECONDS = 0.01


def throttle(speed: float, argv: list[str]) -> None:
    """Run a server, frozen for a share of every few milliseconds."""
    server = psutil.Popen(argv)
    with suppress(psutil.Error):
        while server.poll() is None:
            time.sleep(_PERIOD_SECONDS * speed)
            server.suspend()
            time.sleep(_PERIOD_SECONDS * (1 - speed))
            server.resume()


def slowed(server: Path, speed: float, folder: Path) -> Path:
    argv = [sys.executable, str(Path(__file__).resolve()), THROTTLE, str(speed), str(server)]
    windows = sys.platform == "win32"
    launcher = folder / ("slowed.cmd" if windows else "slowed")
    text = f"@{subprocess.list2cmdline(argv)} %*\n" if windows else f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'
    launcher.write_text(text)
    launcher.chmod(0o755)
    return launcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock", type=Path)
    parser.add_argument("built", type=Path)
    parser.add_argument("--speed", type=float, default=0.6, help="the share of time that the slowed server runs")
    parser.add_argument("--only", choices=["built", "slowed"])
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:own])
    print(
        "| Candidate | Verdict | Launches of each | Decode ratio | Prompt ratio | Seconds |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        built = options.built.resolve()
        candidates = {"built": built, "slowed": slowed(built, options.speed, Path(folder))}
        for name in [options.only] if options.only else candidates:
            gate = [sys.executable, "-c", "from llama_suffix.cli import main; main()", "gate", "--json", "--fresh"]
            gate += ["--baseline", str(options.stock), "--candidate", str(candidates[name]), *sys.argv[own + 1 :]]
            started = time.monotonic()
            result = json.loads(subprocess.run(gate, stdout=subprocess.PIPE, check=False).stdout)
            if "error" in result:
                sys.exit(result["error"])
            ratios = ["{ratio:.3f} [{low:.3f}, {high:.3f}]".format(**each) for each in result["overall"].values()]
            cells = [name, result["verdict"], str(result["launches"]), *ratios, f"{time.monotonic() - started:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == [THROTTLE]:
        throttle(float(sys.argv[2]), sys.argv[3:])
    else:
        main()
