"""Joining stages that were saved apart, each numbered from 0, into one checkpoint under the model's own names."""

from stagewise.tools.repair.inputs import open_input
from stagewise.tools.repair.planning import RepairOptions, RepairPlan, plan_repair, write_repair

__all__ = ["RepairOptions", "RepairPlan", "open_input", "plan_repair", "write_repair"]
