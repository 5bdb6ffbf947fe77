"""A pool of live gloo ranks, so that many tests share one start-up."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "tests.pause_gc",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "peft",
        "pytest",
        "s3fs",
        "stagewise.checkpoint.run.checkpointer",
        "stagewise.cli",
        "stagewise.huggingface.loading",
        "stagewise.integrations.trl",
        "stagewise.training.pipeline",
    ]
)


class RankDied(Exception):
    """The outcome of a rank whose process ended."""


def _serve(rank, world_size, rendezvous, pipe):
    import torch
    import torch.distributed as dist

    gc.freeze()  # A collection would copy every page that holds one of the server's objects.
    gc.enable()
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world_size, timeout=timedelta(seconds=90)
    )
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(*args))
        except BaseException as error:
            error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
            pipe.send(error)


class RankPool:
    """Runs a module-level function on every rank. It starts on first use, and again after a failure."""

    def __init__(self, world_size):
        self.world_size = world_size
        self.processes = []
        self._pipes = []

    def run(self, function, *args, timeout=120):
        """Return each rank's result, or raise the first rank's error."""
        results = self.outcomes(function, *args, timeout=timeout)
        errors = [result for result in results if isinstance(result, BaseException)]
        if errors:
            self.close()
            for other in errors[1:]:  # The first rank may only have timed out waiting for the one that failed.
                errors[0].add_note("".join(traceback.format_exception(other)))
            raise errors[0]
        return results

    def outcomes(self, function, *args, timeout=120):
        """Return each rank's result or error. A rank that hangs fails the test."""
        if not self.processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        deadline = time.monotonic() + timeout
        results = []
        for rank, pipe in enumerate(self._pipes):
            if not pipe.poll(max(0, deadline - time.monotonic())):
                self.close()
                raise TimeoutError(f"rank {rank} hung in {function.__name__}; earlier ranks gave {results}")
            try:
                results.append(pipe.recv())
            except (EOFError, ConnectionError):
                results.append(RankDied(f"rank {rank} died"))
        if any(isinstance(result, RankDied) for result in results):
            self.close()
        return results

    def threads(self):
        """How many the first rank runs."""
        is_alive = self.processes and self.processes[0].is_alive()
        return len(os.listdir(f"/proc/{self.processes[0].pid}/task")) if is_alive else 0

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self._folder.cleanup()
        self.processes, self._pipes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.world_size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, self.world_size, f"{self._folder.name}/rendezvous", theirs)
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)
