"""Running one stage of a forward that was written for the whole model.

Each stage runs the model's own forward from the top. The modules of earlier stages return tensors that have no data
(`absent`), so the code between them costs nothing, and masks and positions come out as they do in the whole model.
At the stage's first module the received activation takes over; at the next stage's first, the forward is left
(`staging`). Which values cross is decided at the split (`cuts`), from one run with no data at all (`rehearsal`).
What a later stage cannot repeat is absent too, or is refused: random numbers (`draws`), and what a module leaves
behind beside its output (`footprint`, `effects`).
"""
