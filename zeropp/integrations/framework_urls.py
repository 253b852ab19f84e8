"""What happens when a framework is given a URL as the place of its checkpoints."""

import os
from typing import Any

from zeropp import urls
from zeropp.errors import UsageError


def validate_only_folders(original: Any, path: str | os.PathLike[str]) -> None:
    """Lightning saves to a URL, but before a load it looks for that on the local disk."""
    if not urls.is_url(path):
        original(path)


def refuse_for_trainer(original: Any, config: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    _refuse("Trainer", args.output_dir)
    original(config, args, *rest, **kwargs)


def refuse_for_accelerate(
    original: Any, accelerator: Any, output_dir: Any = None, *rest: Any, **kwargs: Any
) -> Any:
    if accelerator.state.deepspeed_plugin is not None:
        named = accelerator.project_configuration.automatic_checkpoint_naming
        _refuse("accelerate", accelerator.project_dir if named else output_dir)
    return original(accelerator, output_dir, *rest, **kwargs)


def _refuse(library: str, place: str | os.PathLike[str] | None) -> None:
    """The engine's half of a checkpoint would go to the store, and the library's would not."""
    if place is not None and urls.is_url(place):
        raise UsageError(
            f"{urls.shown(os.fspath(place))} is a URL, which {library} would take for a local "
            "folder's name. Give it a folder, such as that of a mounted bucket. Only the "
            "engine's own save_checkpoint, and Lightning, can save to a URL."
        )
