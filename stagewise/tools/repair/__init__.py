"""Joining stages that were saved apart, each numbered from 0, into one checkpoint under the model's own names."""

from stagewise.tools.repair.mend import Choices, RepairPlan, plan_repair, write_repair
from stagewise.tools.repair.sources import open_source

__all__ = ["Choices", "RepairPlan", "open_source", "plan_repair", "write_repair"]
