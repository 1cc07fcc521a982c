"""convatlas: a website of what a convolutional network learned and where it looks."""

from typing import Any

from .errors import AtlasError

__all__ = ["AtlasError", "analyse", "compare", "report"]


def __getattr__(name: str) -> Any:
    # Imported lazily, to keep `convatlas --help` fast.
    if name in __all__:
        from .commands import api

        return getattr(api, name)
    raise AttributeError(name)
