"""transformers' ``Trainer``, with the model split into a pipeline."""

from stagewise.integrations.transformers.trainer import PipelineMixin as PipelineMixin
from stagewise.integrations.transformers.trainer import PipelineTrainer as PipelineTrainer
