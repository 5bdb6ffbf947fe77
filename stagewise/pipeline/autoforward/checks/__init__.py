"""What a later stage could not repeat: random numbers, and what a module changes beside its output."""
