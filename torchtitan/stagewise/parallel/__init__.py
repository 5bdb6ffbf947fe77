"""How a job's model is spread over its ranks."""
