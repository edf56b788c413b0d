"""The end of a Slurm job, and the script that requeues it. The stand-ins act as Slurm 22.05 with proctrack/cgroup."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from open_llama.errors import UserError
from open_llama.training.stops import REASONS, StopRequests
from tests.support import ROOT, free_port
from tests.support.forks import wait_until
from tests.support.runs import at_step, steps_saved

STAND_INS = {
    # Two tasks on the loopback interface stand for two nodes.
    "srun": 'shift 2; for node in 0 1; do SLURM_NODEID=$node "$@" & pids+=($!); done\n'
    'echo "${pids[@]}" > tasks; for pid in "${pids[@]}"; do wait "$pid" || exit; done',
    # A signal reaches the tasks of a step, and none of their children.
    "scancel": "kill -USR1 $(< tasks)",
    # Times are local unless SLURM_TIME_FORMAT says otherwise, the id of an array lists all of its tasks, and even
    # a cancelled job can be requeued.
    "scontrol": """case "$*" in
        "show hostnames "*) echo 127.0.0.1 ;;
        "requeue $SLURM_JOB_ID") echo "$*" >> requeued ;;
        "--oneliner show job $SLURM_JOB_ID")
            end=Unknown
            if [[ -e end ]]; then end=$(TZ=XXX-9 date -d "@$(< end)" "+${SLURM_TIME_FORMAT:-%FT%T}"); fi
            if [[ $SLURM_ARRAY_JOB_ID ]]; then echo "JobId=${SLURM_JOB_ID}1 $(< state) EndTime=1 Deadline=N/A"; fi
            echo "JobId=$SLURM_JOB_ID JobName=open_llama $(< state) Dependency=(null) EndTime=$end Deadline=N/A" ;;
        *) exit 1 ;;
    esac""",
}
RUNNING = "JobState=RUNNING Reason=None PreemptTime=None"
PREEMPTED = "JobState=RUNNING Reason=None PreemptTime=2030-01-01T12:00:00"
CANCELLED = "JobState=COMPLETING Reason=None"
AT_LIMIT = "JobState=COMPLETING Reason=TimeLimit"
JOB_END = "the end of its Slurm job"
NEAR_THE_END = "time.time = lambda real=time.time: real() + 3400"  # of a job of one hour


class Job:
    def __init__(self, project, forks):
        self.project, self.forks, self.script = project, forks, None
        for name, text in STAND_INS.items():
            self.stand_in(name, text)
        Path("state").write_text(RUNNING)

    def stand_in(self, name, text):
        os.chmod(self.project.file(f"bin/{name}", f"#!/bin/bash\n{text}\n".encode()), 0o755)

    def submit(self, *overrides):
        command = ["bash", ROOT / "recipes/slurm/pretrain.sbatch", self.project.path, *overrides]
        self.script = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)

    def run_rank(self, *overrides, before="", status=0):
        """Submit the script, and run a forked rank in place of its step. The step lasts until `end`."""
        self.stand_in(
            "srun", 'echo "$OPEN_LLAMA_STOP_FILE" > step; until [[ -s exit ]]; do sleep 0.02; done; exit $(< exit)'
        )
        self.submit(*overrides)
        wait_until(lambda: Path("step").exists() and Path("step").read_text())
        env = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": int(time.time()) + 3600}
        env["OPEN_LLAMA_STOP_FILE"] = Path("step").read_text().strip()
        return self.forks.run(self.project.path, *overrides, env=env, before=before, status=status)

    def terminate(self, state):
        Path("state").write_text(state)
        self.script.send_signal(signal.SIGTERM)

    def end(self, status=0):
        """End the step with `status`, and return the script's status and how often it requeued the job."""
        Path("exit").write_text(str(status))
        self.errors = self.script.communicate(timeout=120)[1]
        return self.script.returncode, len(Path("requeued").read_text().splitlines()) if Path(
            "requeued"
        ).exists() else 0


@pytest.fixture
def job(trilingual, forks, monkeypatch):
    trilingual.training.update(max_steps=4, learning_rate=1e-3, per_device_train_batch_size=2, eval_strategy="no")
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OPEN_LLAMA_STOP_"))]:
        monkeypatch.delenv(name)
    env = {"PATH": f"{trilingual.folder / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"SLURM_JOB_ID": str(free_port() % 10_000), "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "a,b"}
    for name, value in (env | {"SLURM_CPUS_ON_NODE": "1"}).items():
        monkeypatch.setenv(name, value)
    yield (job := Job(trilingual, forks))
    if job.script and job.script.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(job.script.pid, signal.SIGTERM)
        job.end()


@pytest.mark.parametrize(
    ("env", "limit", "stops_after"),
    [
        ({"SLURM_JOB_END_TIME": "2000003600"}, None, 3300),
        ({}, 3600, 3300),  # before Slurm 23.02
        ({"SLURM_ARRAY_JOB_ID": "7"}, 3600, 3300),
        ({"SLURM_JOB_END_TIME": "1999999000"}, 3600, 3300),  # the job was extended
        ({"OPEN_LLAMA_STOP_MARGIN": "3000"}, 3600, 600),
        ({"OPEN_LLAMA_STOP_MARGIN": "20"}, 3600, 3580),
        ({"OPEN_LLAMA_STOP_MARGIN": "4000"}, 3600, 1800),
        ({}, 240, 120),
        ({}, None, None),
    ],
)
def test_a_run_stops_a_margin_before_its_job_ends(job, monkeypatch, env, limit, stops_after):
    started = 2_000_000_000
    if limit:
        Path("end").write_text(str(started + limit))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    requests = StopRequests(None, started)

    def reason_after(seconds):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: started + seconds)
            return REASONS[requests.reason]

    assert reason_after((stops_after or 10**9) - 1) == ""
    assert stops_after is None or reason_after(stops_after) == JOB_END


def test_an_unknown_end_is_a_warning_and_a_bad_margin_an_error(job, monkeypatch, caplog):
    job.stand_in("scontrol", "exit 1")
    assert StopRequests(None, time.time()).reason == 0
    assert "set time_limit" in caplog.text
    monkeypatch.setenv("OPEN_LLAMA_STOP_MARGIN", "5m")
    with pytest.raises(UserError, match="OPEN_LLAMA_STOP_MARGIN: expected a whole number of seconds"):
        StopRequests(None, time.time())


def test_ranks_under_a_script_of_the_user_save_with_no_signal(trilingual, forks):
    env = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": int(time.time()) + 3600}
    done = forks.run(trilingual.path, "training.eval_strategy=no", ranks=2, env=env, before=at_step(2, NEAR_THE_END))
    assert f"stopped by {JOB_END} after step 2 of 4" in done.stderr
    assert steps_saved() == [2]


@pytest.mark.parametrize(
    ("overrides", "step", "requeues"), [([], 2, 1), ([], 4, 0), (["time_limit=0.001"], 2, 0)], ids=str
)
def test_only_a_run_that_the_end_of_its_job_left_unfinished_is_requeued(job, overrides, step, requeues):
    job.run_rank(*overrides, before=at_step(step, NEAR_THE_END))
    assert job.end() == (0, requeues)


def test_a_run_that_fails_once_its_time_is_up_is_not_requeued(job):
    failure = "\n" + at_step(3, "os._exit(2)", "on_save")
    job.run_rank(before=at_step(2, NEAR_THE_END) + failure.replace("hook", "fail"), status=2)
    assert steps_saved() == [2]
    assert job.end(2) == (2, 0)


def test_a_job_that_is_cancelled_once_its_time_is_up_stays_cancelled(job):
    job.run_rank(before=at_step(2, NEAR_THE_END))
    job.script.send_signal(signal.SIGUSR1)
    job.terminate(CANCELLED)
    assert job.end() == (0, 0)


def test_a_job_that_reaches_its_limit_during_a_save_is_requeued_at_once(job):
    job.run_rank("training.save_steps=1", before=at_step(3, "os._exit(137)"), status=137)
    job.terminate(AT_LIMIT)
    wait_until(Path("requeued").exists, seconds=30)
    assert job.end(137) == (137, 1)


def test_a_preempted_job_saves_and_stays_for_slurm_to_requeue(job):
    job.run_rank(before=at_step(2, "os.kill(os.getpid(), signal.SIGTERM)"))
    assert steps_saved() == [2]
    Path("state").write_text(PREEMPTED)
    Path("exit").write_text("143")  # the launcher's status after a SIGTERM
    with pytest.raises(subprocess.TimeoutExpired):
        job.script.wait(timeout=0.5)
    job.terminate(CANCELLED)
    assert job.end(143) == (143, 0)


def test_a_job_that_made_no_step_is_not_requeued(job):
    rank = job.run_rank("training.eval_strategy=steps", before=at_step(1, NEAR_THE_END, "on_train_begin"))
    assert "after step 0" in rank.stderr
    assert job.end() == (1, 0)
    assert "saved no new step" in job.errors


@pytest.mark.slow
def test_usr1_to_the_script_alone_makes_two_nodes_save_and_requeue(job):
    """That is what `sbatch --signal=B:USR1@SECONDS` sends."""
    project, folder = job.project, "two nodes; $(touch ran)"
    project.training.update(max_steps=100_000, warmup_steps=0, lr_scheduler_type="constant", save_steps=100_000)
    Path("accelerate_configs").symlink_to(ROOT / "accelerate_configs")
    job.submit(f"training.output_dir={folder}")
    metrics = Path(folder, "metrics.jsonl")
    wait_until(lambda: job.script.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 5))
    job.script.send_signal(signal.SIGUSR1)
    assert job.end() == (0, 1), job.errors
    assert "ranks 2" in job.errors
    assert not Path("ran").exists()
    [step] = steps_saved(folder)
    project.train(f"training.max_steps={step}")
    losses, expected = ([line["loss"] for line in project.metrics("loss", name)] for name in (folder, "out"))
    assert losses == pytest.approx(expected, abs=1e-4)
