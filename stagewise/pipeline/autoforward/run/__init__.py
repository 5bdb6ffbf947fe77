"""At each call: run the forward from the top, compute this stage's modules, and leave at the next boundary."""
