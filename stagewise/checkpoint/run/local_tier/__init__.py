"""Snapshots on the nodes' own disks: checkpoints whose files are spread over the nodes, each on two of them."""
