"""Imports a user's function or class that an option names as `module:name`."""

import os
import pkgutil
import sys
from typing import Any


def import_object(option: str, reference: str) -> Any:
    """The module is searched for in the working directory first, as under `python -m`."""
    module, _, name = reference.partition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError(f"`{option}` must have the form module:name, but is {reference!r}")
    directory = os.getcwd()
    sys.path.insert(0, directory)
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"`{option}` {reference} cannot be imported from {directory}: {error}") from error
    finally:
        # It stays last for the module's later imports, where it cannot shadow a library that is not yet imported.
        sys.path.append(sys.path.pop(sys.path.index(directory)))
