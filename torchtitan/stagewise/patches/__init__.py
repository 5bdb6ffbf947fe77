"""Every change that Stagewise makes to upstream's code."""
