"""A save: the planner and the writer that ``dcp.save`` drives, and staging for the background."""
