"""Imported by a job under test. It adds the Llama flavor `tiny`, and the probe."""

from torchtitan.models.llama3 import TransformerModelArgs, llama3_args

import tests.integration.training.probe  # noqa: F401

llama3_args["tiny"] = TransformerModelArgs(dim=16, n_layers=2, n_heads=2, vocab_size=64, multiple_of=8)
