"""Joining stages that were saved apart, each numbered from 0, into one checkpoint under the model's own names."""

from stagewise.tools.repair.inputs import open_input as open_input
from stagewise.tools.repair.planning import RepairOptions as RepairOptions
from stagewise.tools.repair.planning import RepairPlan as RepairPlan
from stagewise.tools.repair.planning import plan_repair as plan_repair
from stagewise.tools.repair.planning import write_repair as write_repair
