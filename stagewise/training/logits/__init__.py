"""A loss without whole logits.

The logits of a microbatch are the largest tensor of a step, and a cross-entropy needs only those that have a label, a
few at a time. So the head returns deferred logits, which are computed when their use is known.
"""
