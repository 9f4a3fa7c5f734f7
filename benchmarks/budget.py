"""A run with a budget of minutes, which is killed during its training and then resumed. See docs/benchmarks.md.

It runs the real command on one device, with the long run's files. The time is the clock's, for both commands together.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from quality_store import parser_with_overrides

HERE = Path(__file__).parent
KILLED_AFTER_SECONDS = 10
"""This is counted from the choice of epochs."""


def choice_in(store: str) -> dict[str, Any]:
    records = [json.loads(file.read_text()) for file in Path(store).glob("recipes/*/budgets/*.json")]
    return next((choice for record in records for choice in record["choices"]), {})


def main() -> None:
    parser = parser_with_overrides(__doc__, HERE / "standard.yaml")
    parser.add_argument("minutes", type=float)
    parser.add_argument("--data", type=Path, default=HERE / "data/answered")
    options = parser.parse_args()
    files = sorted(options.data.absolute().glob("*.jsonl*"))
    datasets = [{"name": file.name.partition(".")[0], "source": str(file), "answers": "generate"} for file in files]
    with tempfile.TemporaryDirectory() as store:
        keys = [f"datasets={json.dumps(datasets)}", "drafters=eagle3", f"store={store}", *options.overrides]
        keys.append(f"budget.gpu_hours={options.minutes / 60}")
        command = [
            sys.executable,
            "-m",
            "draftmill",
            "run",
            options.recipe,
            "--json",
            *(f"--set={key}" for key in keys),
        ]
        started = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as first:
            while not choice_in(store).get("training"):
                if first.poll() is not None:
                    sys.exit("The run ended before it had chosen its epochs")
                time.sleep(0.5)
            time.sleep(KILLED_AFTER_SECONDS)
            os.killpg(first.pid, signal.SIGKILL)
        chosen = choice_in(store)
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        minutes = (time.monotonic() - started) / 60
        print(result["budget"])
        print(f"The resume has {'the same' if choice_in(store) == chosen else 'another'} choice")
        print(f"It took {minutes:.1f} of {options.minutes:g} minutes, or {minutes / options.minutes:.0%}")
        print(f"τ: {result['acceptance']}")


if __name__ == "__main__":
    main()
