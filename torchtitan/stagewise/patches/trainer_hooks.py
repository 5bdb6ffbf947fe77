"""Hooks that upstream's ``Trainer`` lacks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torchtitan.components.validate as upstream_validate
import torchtitan.train as upstream_train
from torchtitan.protocols.train_spec import TrainSpec

from torchtitan.stagewise.patches.parallelism import ReplicatingDims


@contextlib.contextmanager
def constructing_trainer(spec: TrainSpec, validation_loader: Callable[..., Any]) -> Iterator[None]:
    """``Trainer.__init__`` and its validator look these up by name, with no way to pass others in."""
    with (
        mock.patch.object(upstream_train, "train_spec_module", SimpleNamespace(get_train_spec=lambda name: spec)),
        mock.patch.object(upstream_train, "ParallelDims", ReplicatingDims),
        mock.patch.object(upstream_train, "CheckpointManager", lambda **arguments: None),
        mock.patch.object(upstream_validate, "build_text_validation_dataloader", validation_loader),
    ):
        yield


@contextlib.contextmanager
def training(clip_grad_norm: Callable[..., torch.Tensor]) -> Iterator[None]:
    """``train_step`` has no hook between backward and clipping, where the gradients of tied weights are summed.

    And ``train`` ends with a sleep of two seconds in place of a barrier.
    """
    no_sleep = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    with (
        mock.patch.object(upstream_train.dist_utils, "clip_grad_norm_", clip_grad_norm),
        mock.patch.object(upstream_train, "time", no_sleep),
    ):
        yield
