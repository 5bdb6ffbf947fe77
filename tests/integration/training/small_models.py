"""Imported by a job under test. It adds flavors whose steps and saves take a tenth of `debugmodel`'s time.

`narrow` has the layers of each family's `debugmodel`, and `tiny` is the Llama of the release's fixture.
"""

from dataclasses import replace

from torchtitan.models.deepseek_v3 import deepseekv3_args
from torchtitan.models.llama3 import TransformerModelArgs, llama3_args
from torchtitan.models.llama4 import llama4_args
from torchtitan.models.qwen3 import qwen3_args


def _add_narrow(flavors, **sizes):
    flavors["narrow"] = replace(flavors["debugmodel"], dim=64, n_heads=4, **sizes)


_add_narrow(llama3_args, multiple_of=16)
_add_narrow(llama4_args, multiple_of=16)
_add_narrow(qwen3_args, n_kv_heads=2, head_dim=32, hidden_dim=128)
_add_narrow(
    deepseekv3_args,
    inter_dim=128,
    moe_inter_dim=32,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=16,
    v_head_dim=16,
)
llama3_args["tiny"] = TransformerModelArgs(dim=16, n_layers=2, n_heads=2, vocab_size=64, multiple_of=8)
