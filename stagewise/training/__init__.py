"""Training a split model as if it were whole: ``Pipeline``, and the steps that one of its calls takes.

A call checks the batch, counts what the loss averages over, cuts the batch into microbatches, runs the schedule, and
sums the gradients of replicas and ties. ``pipeline.py`` has these steps in that order.
"""

from stagewise.training.schedules import Action as Action
from stagewise.training.schedules import Schedule as Schedule
