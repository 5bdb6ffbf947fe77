"""The forward of a ``Pipeline``'s stages, which are given the batch and a tape of what the earlier stages did.

A part that runs under one of torch's schedules is sent tensors alone, so it has to predict what the earlier stages'
modules returned. A ``Pipeline`` carries any message, so its stages are told: each runs the model's forward from the
top, answers the earlier stages' calls from the tape, and computes and records from where the tape ends.
"""
