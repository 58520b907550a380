"""Version 0: the checkpoint that the manifest names."""

from pathlib import Path

from huggingface_hub import snapshot_download

SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def base_folder(model: str, revision: str | None, weights: bool = True, cache: str | None = None) -> Path:
    """A hub model's folder is named after its commit."""
    if Path(model).is_dir():
        return Path(model)
    wanted = [*SETTINGS_FILES, *(["*.safetensors"] if weights else [])]
    return Path(
        snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]
        )
    )
