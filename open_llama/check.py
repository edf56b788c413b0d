"""Try a run on this machine before paying for it.

It compares the run's loss and gradients with the stock model's, saves and resumes, and measures speed, memory and disk.
It works in a temporary folder, pushes nothing, and exits with 0 only if all holds.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from open_llama.command_line import parse_command_line
from open_llama.console import command
from open_llama.errors import UserError
from open_llama.storage import finite

if TYPE_CHECKING:
    from open_llama.training.check_comparison import Comparison
    from open_llama.training.preflight import Trial


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with `argv`. It exits with status 1 if a test fails, and with 2 if the run cannot be tried."""
    findings, first_rank = Findings(), os.environ.get("RANK", "0") == "0"
    with command():
        try:
            given = parse_command_line(argv, __doc__, switches={"--json": "print the findings as one JSON object"})
            with _output_on_stderr():
                from open_llama.training.preflight import (
                    check,  # torch takes seconds to import, and `--help` needs none
                )

                findings.add_comparison(check(given.config, on_trial=findings.add_trial))
        except (UserError, KeyboardInterrupt) as error:
            findings.problems.append(str(error) or "the check was interrupted")
            if first_rank and "--json" in (sys.argv if argv is None else argv):
                print(json.dumps(findings.as_json()), flush=True)
            if isinstance(error, KeyboardInterrupt):
                raise SystemExit(130) from None
            raise
    if first_rank:  # were another rank to fail first, the launcher would kill this one before it has printed
        print(json.dumps(findings.as_json()) if given.json else findings.as_text(), flush=True)
        if findings.problems:
            raise SystemExit(1)


@dataclass
class Findings:
    """What the check has found so far, so that one which ends early still reports it. None means not measured."""

    loss_error: float | None = None
    gradient_error: float | None = None
    resumes: bool | None = None
    tokens_per_second: float | None = None
    hours: float | None = None
    peak_memory_bytes: int | None = None
    checkpoint_bytes: int | None = None
    disk_bytes: int | None = None  # the most that the run folder will hold
    problems: list[str] = field(default_factory=list)
    lines: dict[str, str] = field(default_factory=dict)  # the same in words, by heading

    def add_trial(self, trial: "Trial") -> None:
        seconds = sum(each for _, each in trial.work.values())
        self.tokens_per_second, self.hours = trial.tokens_per_second, seconds / 3600
        self.peak_memory_bytes, self.checkpoint_bytes = trial.peak_memory, trial.checkpoint_bytes
        self.disk_bytes, self.resumes = trial.disk_bytes, not trial.resume_faults
        if trial.resume_faults:
            self.problems.append(f"after a save and a resume, these differ: {', '.join(trial.resume_faults)}")
        parts = (
            f"{count:,} {what}{'s' * (count != 1)} in {_duration(each)}" for what, (count, each) in trial.work.items()
        )
        self.lines |= {
            "devices": trial.devices,
            "path": trial.path,
            "speed": f"{trial.tokens_per_second:,.0f} tokens a second",
            "time": f"{_duration(seconds)}: {', '.join(parts)}",
            "memory": f"{_size(trial.peak_memory)} of {_size(trial.total_memory)}, "
            + ("on the fullest GPU" if trial.on_gpu else "in the largest process"),
            "disk": f"{_size(trial.checkpoint_bytes)} a checkpoint, {_size(trial.disk_bytes)} for the run; "
            f"{_size(trial.free_disk_bytes)} are free",
            "resume": "differs" if trial.resume_faults else "gives the same rows, losses and optimizer state",
        }
        if trial.disk_bytes > trial.free_disk_bytes:
            self.lines["disk"] += ". THAT IS TOO LITTLE: lower training.save_total_limit, or save elsewhere"

    def add_comparison(self, found: "Comparison") -> None:
        self.loss_error, self.gradient_error = found.errors
        scope = f"on {found.rows} row{'s' * (found.rows != 1)}" + (
            f", with {found.layers} of {found.depth} layers" if found.layers else ""
        )
        for name, error, allowed in zip(("loss", "gradient"), found.errors, found.allowed, strict=True):
            self.lines[name] = f"differs from the stock model's by {error:.1e} (allowed: {allowed:.0e}), {scope}"
            if not error <= allowed:
                self.problems.append(f"the {name} differs from the stock model's by {error:.1e}, beyond {allowed:.0e}")
        self.lines["documents"] = "see each other" if found.leaks else "do not see each other"
        if found.leaks:
            self.problems.append("in a packed row, a document attends to the one before it")

    def as_json(self) -> dict[str, Any]:
        return finite({"ok": not self.problems} | {key: each for key, each in asdict(self).items() if key != "lines"})

    def as_text(self) -> str:
        width = max(map(len, self.lines), default=0)
        lines = [f"{heading:{width}}  {text}" for heading, text in self.lines.items()]
        return "\n".join([*lines, *([f"FAILED: {problem}" for problem in self.problems] or ["All holds."])])


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


@contextmanager
def _output_on_stderr() -> Iterator[None]:
    """Keep stdout for the findings. Gloo, NCCL and DeepSpeed write to it too, from C++ as well as from Python."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


if __name__ == "__main__":
    main()
