"""Every model of transformers, for every task, through a Pipeline and beside the unsplit model."""
