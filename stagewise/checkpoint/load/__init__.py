"""A load: key matching, and the planner and the reader that ``dcp.load`` drives."""
