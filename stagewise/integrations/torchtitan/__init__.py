"""The plug-in for torchtitan 0.4: name-keeping stages, tied weights, whole checkpoints and a save on SIGTERM."""

from importlib import metadata

from stagewise import ConfigError

if not metadata.version("torchtitan").startswith("0.4."):
    raise ConfigError(
        f"the plug-in is for torchtitan 0.4, and {metadata.version('torchtitan')} is installed. "
        "For 0.2.2 use Stagewise's own trainer, run_llama_train.sh."
    )

from stagewise.integrations.torchtitan.trainer import with_stagewise as with_stagewise
