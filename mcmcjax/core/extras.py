"""Optional packages, imported when they are first needed."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """A module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module.split(".")[0]}. In your clone of mcmcjax: pip install ".[{extra}]"'
        ) from error
