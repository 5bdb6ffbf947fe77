"""Training a split model as if it were whole: ``Pipeline``, and the steps that one of its calls takes.

A call checks the batch, counts what the loss averages over, cuts the batch into microbatches, runs the schedule, and
sums the gradients of replicas and ties. ``pipeline.py`` has these steps in that order.
"""

from stagewise.training.balancing import default_layout as default_layout
from stagewise.training.balancing import estimate_time as estimate_time
from stagewise.training.balancing import memory_of as memory_of
from stagewise.training.logits.cross_entropy import mean_cross_entropy as mean_cross_entropy
from stagewise.training.logits.head import HeadCall as HeadCall
from stagewise.training.logits.head import find_head as find_head
from stagewise.training.logits.head import head_name as head_name
from stagewise.training.schedules import Action as Action
from stagewise.training.schedules import Schedule as Schedule
