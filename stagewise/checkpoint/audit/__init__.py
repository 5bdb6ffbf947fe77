"""The proof, before a save counts, that it loses nothing."""
