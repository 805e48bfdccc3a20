"""Run the GPU's tests and the benchmark's main cells within a time limit, and write a report.

It installs and downloads nothing: the models have random weights, and the rows are made up. It
needs only torch, transformers, accelerate, peft and pytest.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["torch", "transformers", "accelerate", "peft", "pytest"]
TESTS_SHARE = 0.4
"""The most of the time that the tests may take. The benchmark gets all that they leave."""
SPARE_SECONDS = 5
"""Kept back for ending a process and writing the report."""
NAME_THE_GPU = "import torch; print(torch.cuda.get_device_name(), 'with CUDA', torch.version.cuda)"


class Stage(NamedTuple):
    outcome: str
    seconds: float
    output: str

    @property
    def passed(self):
        return self.outcome == "passed"


def run_stage(name, arguments, seconds, folder, **variables):
    """Run Python on the checkout's source, and kill it if it takes longer than `seconds`.

    Its output goes straight to files, so what it printed before then is kept.
    """
    print(f"{name}: up to {seconds:.0f} s, logged in {folder / name}.*", flush=True)
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        **variables,
    }
    output_path = folder / f"{name}.out"
    began = time.monotonic()
    with output_path.open("wb") as output, (folder / f"{name}.err").open("wb") as errors:
        try:
            process = subprocess.run(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=errors,
                timeout=max(seconds, 0),
            )
            outcome = "passed" if process.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
    text = output_path.read_text(encoding="utf-8", errors="replace")
    return Stage(outcome, time.monotonic() - began, text.strip())


def write_made_up_data(folder):
    """Write rows of invented words, of about the lengths that SST-2's and E2E's have."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghiklmnoprstuw", k=4)) for _ in range(400)]
    # The tokenizer is trained on these rows, and should have a token for each label word too.
    words += ["It", "was", "great", "terrible", "Facts", "Text"]

    def text(min_words, max_words):
        return " ".join(rng.choices(words, k=rng.randint(min_words, max_words)))

    labels = ["negative", "positive"] * 1000
    data_sets = {
        "sst2": [{"text": text(4, 44), "label": label} for label in labels],
        "e2e": [{"source": text(18, 44), "target": text(12, 38)} for _ in range(2000)],
    }
    for name, rows in data_sets.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "train.jsonl").write_text("\n".join(json.dumps(row) for row in rows))


def package_versions():
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    except metadata.PackageNotFoundError as error:
        raise SystemExit(
            f"{sys.executable} lacks {error.name}. Name a Python that has {', '.join(PACKAGES)}, "
            "as in `make gpu PYTHON=.venv/bin/python`."
        ) from None


def format_report(device, versions, tests, speed):
    return (
        f"# softprompt on {device}\n\n"
        f"Python {sys.version.split()[0]}, {versions}.\n\n"
        f"## Tests: {tests.outcome}, after {tests.seconds:.0f} s\n\n"
        f"```text\n{tests.output}\n```\n\n"
        f"## Speed against PEFT: {speed.outcome}, after {speed.seconds:.0f} s\n\n"
        "The weights are random and the rows are made up. Any tracebacks are in `speed.err`.\n\n"
        f"{speed.output}\n"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu", help="a folder")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: test on a stand-in device, and time toy models on the CPU",
    )
    arguments = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * arguments.minutes - SPARE_SECONDS
    versions = package_versions()
    folder = arguments.output.resolve()
    report_path = folder / "report.md"
    write_made_up_data(folder / "data")
    report_path.unlink(missing_ok=True)  # An earlier run's must not pass for this one's.

    def seconds_left():
        return deadline - time.monotonic()

    if arguments.rehearse:
        device = "a CPU, as a rehearsal that measures nothing of a GPU"
        grid = ["--grid", "toy", "--seconds", "0"]
    else:
        found = run_stage("device", ["-c", NAME_THE_GPU], seconds_left(), folder)
        if not found.passed:
            raise SystemExit(
                f"torch found no CUDA GPU; {folder / 'device.err'} has its reason. "
                "To try this script on a CPU, pass --rehearse."
            )
        device = found.output
        grid = ["--grid", "gpu-main", "--device", "cuda", "--seconds", "3"]

    # The project's pytest options and conftest.py need packages that these tests don't.
    pytest = ["-m", "pytest", "-o", "addopts=", "--noconftest", "--disable-plugin-autoload"]
    pytest += ["-p", "no:cacheprovider", "-v", "--no-header", "--tb=short", "tests/test_gpu.py"]
    stand_in = "full" if arguments.rehearse else ""
    tests = run_stage(
        "tests", pytest, TESTS_SHARE * seconds_left(), folder, SOFTPROMPT_STAND_IN=stand_in
    )
    benchmark = ["benchmarks/speed.py", "--data", folder / "data", *grid]
    benchmark += ["--output", folder / "speed.json"]
    speed = run_stage("speed", benchmark, seconds_left(), folder)

    report_path.write_text(format_report(device, versions, tests, speed), encoding="utf-8")
    print(f"Tests: {tests.outcome}. Benchmark: {speed.outcome}. The report is {report_path}.")
    return 0 if tests.passed and speed.passed else 1


if __name__ == "__main__":
    sys.exit(main())
