"""torchtitan's trainer with name-preserving stages and Stagewise checkpoints."""
