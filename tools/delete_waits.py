"""Deletes each wait in src/tightfit/device/ in turn, from a copy, and checks that a test then fails.

PYTHON=.venv-cuda/bin/python tools/cudasim/run tools/delete_waits.py
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WAIT = re.compile(r"( +)[\w.()]*\b(wait\w*|synchronize|settle)\(.*\)(  #.*)?")
TESTS = ["tests/device/test_waits.py", "tests/device/test_snapshot.py"]


def first_failure(source: Path) -> str | None:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(source), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-rfE", "-m", "cuda", *TESTS]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    named = re.search(r"^(?:FAILED|ERROR) (\S+::\S+)", run.stdout, re.MULTILINE)
    if run.returncode and not named:
        sys.exit(f"error: the tests did not run\n{run.stdout}{run.stderr}")
    return named and named[1]


def main() -> None:
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        source = Path(shutil.copytree(ROOT / "src", Path(folder) / "src"))
        if failure := first_failure(source):
            sys.exit(f"error: {failure} fails with every wait in place")
        for path in sorted((source / "tightfit" / "device").glob("*.py")):
            lines = path.read_text().split("\n")
            for number, line in enumerate(lines):
                if found := WAIT.fullmatch(line):
                    path.write_text("\n".join([*lines[:number], f"{found[1]}pass", *lines[number + 1 :]]))
                    failure = first_failure(source)
                    path.write_text("\n".join(lines))
                    unnoticed += failure is None
                    print(
                        f"{path.name}:{number + 1} {line.strip()}: {failure or 'NO TEST FAILS'}", flush=True
                    )
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    main()
