"""Imported by a job on the hosts. Each rank records its phases and its samples, and is slow or stuck where asked."""

import functools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)
from stagewise.checkpoint.storage import LocalStore
from torchtitan.stagewise.state.checkpoints import JobCheckpoints
from torchtitan.stagewise.step import Validator
from torchtitan.stagewise.trainer import StagewiseTrainer


def record(kind: str, **facts: Any) -> None:
    where = {"host": socket.gethostname(), "rank": int(os.environ["RANK"]), "ranks": int(os.environ["WORLD_SIZE"])}
    round_number = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with open("records.jsonl", "a") as records:
        records.write(json.dumps({"kind": kind, "time": time.time(), "round": round_number, **where, **facts}) + "\n")


def delay(where: str) -> None:
    """Sleep once, if a file such as `delay-save-1` asks this rank to, for the seconds that it holds."""
    request = Path(f"delay-{where}-{os.environ.get('RANK')}")
    if request.exists():
        seconds = float(request.read_text())
        request.unlink()
        time.sleep(seconds)
        record(f"delayed {where}")


def around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in the method's place. It gets the method as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        method = getattr(owner, name)
        setattr(owner, name, functools.wraps(method)(lambda *args, **options: wrapper(method, *args, **options)))

    return replace


@around(StagewiseTrainer, "__init__")
def _build(build: Callable[..., None], *arguments: Any) -> None:
    record("started")
    build(*arguments)
    record("built")


@around(JobCheckpoints, "load")
def _load(load: Callable[..., None], checkpoints: JobCheckpoints, step: int) -> None:
    load(checkpoints, step)
    record("resumed")


@around(StagewiseTrainer, "train_step")
def _step(step: Callable[..., None], trainer: StagewiseTrainer, batches: Iterator[Any]) -> None:
    samples: list[str] = []

    def watched() -> Iterator[Any]:
        for inputs, labels in batches:
            delay("data")
            samples.extend(xxhash.xxh3_64_hexdigest(row.numpy().tobytes()) for row in inputs["input"])
            yield inputs, labels

    step(trainer, watched())
    record("step", step=trainer.step, replica=trainer.pipeline.dp_rank, samples=samples)


@around(LocalStore, "create")
def _create(create: Callable[..., Any], store: LocalStore, name: str, *arguments: Any, **options: Any) -> Any:
    if name.endswith(".distcp"):
        delay("save")
    return create(store, name, *arguments, **options)


@around(Validator, "validate")
def _validate(validate: Callable[..., None], *arguments: Any) -> None:
    validate(*arguments)
    delay("validation")
