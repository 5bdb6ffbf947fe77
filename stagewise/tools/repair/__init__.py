"""Joining stages that were saved apart, each numbered from 0, into one checkpoint under the model's own names."""

from stagewise.tools.repair.inputs import open_source
from stagewise.tools.repair.planning import Choices, RepairPlan, plan_repair, write_repair

__all__ = ["Choices", "RepairPlan", "open_source", "plan_repair", "write_repair"]
