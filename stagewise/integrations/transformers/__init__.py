"""transformers' ``Trainer``, with the model split into a pipeline."""

from stagewise.integrations.transformers.trainer import PipelineMixin, PipelineTrainer

__all__ = ["PipelineMixin", "PipelineTrainer"]
