"""Real processes and real gloo ranks that start at once: forks of one that has imported torch and transformers.

Under a launcher each would spend ten seconds on imports. They also end at once: after their threads and their `atexit`
functions, but without the interpreter's freeing of every module, which takes as long as a tiny run.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from tests.support import ROOT, free_port


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Fork:
    def __init__(self, folder):
        self._folder = folder
        wait_until((folder / "pid").exists)
        self.pid = int((folder / "pid").read_text())

    @property
    def status(self):
        return int((self._folder / "status").read_text()) if (self._folder / "status").exists() else None

    @property
    def stdout(self):
        return (self._folder / "1").read_text()

    @property
    def stderr(self):
        return (self._folder / "2").read_text()

    def signal(self, number):
        """To the process and its workers, as a terminal does."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def wait(self, status=0):
        wait_until(lambda: self.status is not None)
        assert self.status == status, self.stderr[-4000:]
        return self


class Forks:
    def __init__(self, env):
        self._folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", "tests.support.forks"]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, env=os.environ | env, text=True)
        self.started = []

    def start(self, *arguments, module="open_llama.pretrain", env=None, before="", whole_exit=False):
        """`before` is Python that runs in the new process first. With `whole_exit` it ends as any process does."""
        folder = tempfile.mkdtemp(dir=self._folder.name)
        request = [folder, os.getcwd(), env or {}, before, whole_exit, module, list(map(str, arguments))]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        self.started.append(Fork(Path(folder)))
        return self.started[-1]

    def start_ranks(self, ranks, *arguments, env=None, **options):
        shared = {
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        variables = ({**shared, "RANK": rank, "LOCAL_RANK": rank, **(env or {})} for rank in range(ranks))
        return [self.start(*arguments, env=each, **options) for each in variables]

    def run(self, *arguments, ranks=1, status=0, **options):
        """Returns rank 0."""
        started = self.start_ranks(ranks, *arguments, **options) if ranks > 1 else [self.start(*arguments, **options)]
        return next(iter([rank.wait(status) for rank in started]))

    def kill_all(self):
        while self.started:
            if (fork := self.started.pop()).status is None:
                fork.signal(signal.SIGKILL)

    def close(self):
        self._server.communicate()
        self._folder.cleanup()


def _publish(path, number):
    Path(f"{path}.new").write_text(str(number))
    os.rename(f"{path}.new", path)


def _warm_up():
    """Do once what each fork would otherwise do at its first use of torch, transformers and peft."""
    on_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if on_cpu:
        sys.modules["triton"] = None  # for GPUs; once frozen, its objects would be reported as leaks on stderr
    import torch._dynamo
    import torch.distributed.algorithms.ddp_comm_hooks
    import torch.distributed.checkpoint  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import open_llama.training.run  # noqa: F401

    if on_cpu:  # on a GPU this would start CUDA, which a fork cannot use
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    get_checkpoint_conversion_mapping("llama")  # compiles hundreds of patterns


def _skip_clean_up_of_imports():
    """Spare each fork the undoing of what this process has set up, such as torch's operators."""
    from torch._dynamo.utils import dump_compile_times

    atexit.unregister(dump_compile_times)
    for each in gc.get_objects():
        if type(each) is weakref.finalize:
            each.atexit = False
    gc.freeze()  # or each fork would copy and search all these objects


def _end_at_once(statuses):
    for status in statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _serve():
    statuses = []  # empty until a fork's command has ended in an ordinary way
    atexit.register(_end_at_once, statuses)  # the first to be registered runs last
    gc.disable()  # imports leave little garbage, and searching for it takes a sixth of their time
    _warm_up()
    _skip_clean_up_of_imports()
    gc.enable()

    for line in sys.stdin:
        folder, cwd, env, before, whole_exit, module, arguments = json.loads(line)
        if os.fork():
            continue
        if child := os.fork():  # this process only reports how that one ends
            _publish(f"{folder}/status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
        os.setsid()
        os.chdir(cwd)
        os.environ.update({key: str(value) for key, value in env.items()})
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in (1, 2):
            os.dup2(os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _publish(f"{folder}/pid", os.getpid())
        sys.argv[1:] = arguments
        exec(before, {})
        status = 0
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as exit:
            status = exit.code or 0
        if isinstance(status, int) and not whole_exit:
            statuses.append(status)
        sys.exit(status)


if __name__ == "__main__":
    _serve()
