"""``python -m torchtitan.stagewise.launch``: as ``run_llama_train.sh``, with no set-up."""

from torchtitan.stagewise.launch import run

run()
