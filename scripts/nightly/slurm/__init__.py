"""Runs ``scripts/train.slurm`` under a real Slurm on this machine."""
