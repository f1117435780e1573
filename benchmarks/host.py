"""The host's time for one decode step on the CUDA path, with the model and the kernels stubbed. It needs no GPU.

With overlap, a step on a GPU takes about as long as the slower of the device and this. `--baseline COMMIT` also times
release 0.1.0's engine, from that commit of the checkout, in turns with this one.
"""

import argparse
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
# The method, the number of prompts, and their length.
CASES = [
    ("plain", 1, 512),
    ("sage", 1, 4096),
    ("plain", 128, 512),
    ("sage", 64, 512),
    ("plain", 128, 16384),
    ("sage", 64, 16384),
]


def measure(source_directory: Path | str, cases: list[tuple[str, int, int]]) -> list[tuple[float, float]]:
    """For each case, the mean batch size and the milliseconds of a step, in a process of its own."""
    command = [sys.executable, "-c", (ROOT / "benchmarks/host_worker.py").read_text(), json.dumps(cases)]
    return json.loads(subprocess.check_output(command, cwd=source_directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", type=int, default=len(CASES), help="run only this many")
    args = parser.parse_args()
    cases, runs, baseline_runs = CASES[: args.cases], [], []
    with tempfile.TemporaryDirectory() as directory:
        if args.baseline:
            archive = subprocess.check_output(["git", "archive", args.baseline], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(directory, filter="data")
        for _ in range(args.repeats):
            runs.append(measure(ROOT, cases))
            baseline_runs += [measure(directory, cases[:4])] if args.baseline else []
    for index, (method, count, length) in enumerate(cases):
        batch_size, milliseconds = (median(run[index][column] for run in runs) for column in (0, 1))
        line = (
            f"  {method}, {count} x {length} tokens".ljust(32) + f"{batch_size:4.0f} rows {milliseconds:6.3f} ms a step"
        )
        if baseline_runs and index < 4:
            batch_size, baseline = (median(run[index][column] for run in baseline_runs) for column in (0, 1))
            line += f"   {args.baseline}: {batch_size:4.0f} rows {baseline:6.3f} ms, {baseline / milliseconds:.1f}x"
        print(line)


if __name__ == "__main__":
    main()
