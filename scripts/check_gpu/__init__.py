"""What ``scripts/check_gpu.sh`` runs."""
