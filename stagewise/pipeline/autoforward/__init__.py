"""A stage's share of a forward that was written for the whole model. docs/autoforward.md is the guide.

Each stage runs the model's own forward from the top, with a proxy in the place of each layer. The layers of earlier
stages return placeholders, which have a shape and no data, so masks and positions come out as in the whole model.
At the stage's first layer the received activations take over, and at the next stage's first the forward is left.

``trace`` finds those boundaries once, ``run`` is each call, and ``checks`` finds what a later stage could not repeat.
"""
