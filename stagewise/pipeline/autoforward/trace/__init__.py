"""Once, at the split: run the whole forward with no data, and decide where each stage begins and what it is sent."""
