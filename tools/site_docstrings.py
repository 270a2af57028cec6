"""A Griffe extension for the site's reference: a compiled module's stub gets the module's docstrings.

Only the stub has the types and the constructors' signatures, and only the built module has the docstrings.
"""

import inspect
import pkgutil
from typing import Any

import griffe
from mkdocs.exceptions import PluginError


class CompiledDocstrings(griffe.Extension):
    """It imports each module that has a stub, so the package must be installed."""

    def __init__(self) -> None:
        # Griffe would pass over a module that fails to import, and fail later with no word of the cause.
        try:
            pkgutil.resolve_name("cymempool:Arena")
        except ImportError as error:
            raise PluginError(f"the reference needs cymempool to be built and installed: {error}") from error

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        """Copy the docstring of a public class, function or attribute, unless the stub has its own."""
        if not _is_in_stub(obj) or obj.docstring or obj.is_module:
            return
        name = obj.path.removeprefix(f"{obj.module.path}.")
        if any(part.startswith("_") for part in name.split(".")):
            return
        found = pkgutil.resolve_name(f"{obj.module.path}:{name}")
        # A plain value has only the docstring of its type.
        if (callable(found) or inspect.isdatadescriptor(found)) and found.__doc__:
            obj.docstring = griffe.Docstring(found.__doc__, parent=obj)

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Show the arguments of `__new__` as the class's, as those of `__init__` are shown."""
        new = cls.members.get("__new__")
        if _is_in_stub(cls) and isinstance(new, griffe.Function) and "__init__" not in cls.members:
            cls.set_member("__init__", griffe.Function("__init__", parameters=new.parameters))


def _is_in_stub(obj: griffe.Object) -> bool:
    return str(obj.filepath).endswith(".pyi")
