"""Tensor subclasses, such as quantized weights and optimizer state, stored as their plain inner tensors."""
