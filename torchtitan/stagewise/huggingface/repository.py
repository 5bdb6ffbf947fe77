"""From a model's name, folder or URL to a folder that holds its files."""

from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import CONFIG_FILE
from stagewise.huggingface.safetensors_files import INDEX_FILE, SINGLE_FILE, indexed_files
from stagewise.tools.paths import describe_non_checkpoint
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.models.hf_repository import GENERATION_FILE, fetch, in_child, is_hub_name


def weights_folder(model: PathLike) -> Store:
    location = location_of(model)
    if is_hub_name(location):
        folder = fetch(location, [INDEX_FILE, SINGLE_FILE], [CONFIG_FILE, GENERATION_FILE])
        if absent := [file for file in indexed_files(open_store(folder)) if not (folder / file).is_file()]:
            in_child(lambda: hub.download(location, [], absent), location)
        return open_store(folder)
    store = open_store(location)
    if is_file(store):
        raise ConfigError(f"{store} is a single file. Give the model's folder, which also has its {CONFIG_FILE}.")
    if not store.names():
        problem = describe_non_checkpoint(store).partition(".")[0]
        raise ConfigError(f"{store} {problem}. Give a Hugging Face model's folder, or its name on the Hub.")
    return store
