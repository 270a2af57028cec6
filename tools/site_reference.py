"""A MkDocs hook that fails the build if a public name is not in the reference, or has no docstring."""

from collections.abc import Iterator

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocstrings import MkdocstringsPlugin


def _public_names(parent: griffe.Object | griffe.Alias) -> Iterator[griffe.Object | griffe.Alias]:
    """Yield what a module exports, and the members of the classes and modules among those."""
    if parent.is_module:
        if parent.exports is None:
            raise PluginError(f"{parent.path} is public, so it needs an __all__")
        names = [str(name) for name in parent.exports]
    else:
        names = [name for name in parent.members if not name.startswith("_")]
    for member in (parent.members[name] for name in names):
        yield member
        if member.is_module or member.is_class:
            yield from _public_names(member)


def _is_explained(member: griffe.Object | griffe.Alias) -> bool:
    """A field needs no docstring of its own if that of its class names it."""
    if member.docstring:
        return True
    owner = member.parent
    if not (member.is_attribute and owner and owner.is_class and owner.docstring):
        return False
    return f"`{member.name}`" in owner.docstring.value


def on_post_build(config: MkDocsConfig) -> None:
    """Compare the package, as the reference read it, with the entries that were written."""
    plugin = config.plugins["mkdocstrings"]
    assert isinstance(plugin, MkdocstringsPlugin)
    handler = plugin.handlers.get_handler("python")
    package = handler.collect("cymempool", handler.get_options({}))
    integrations = [
        each for name, each in package["integrations"].modules.items() if not name.startswith("_")
    ]

    faults = []
    for member in (each for module in (package, *integrations) for each in _public_names(module)):
        if not _is_explained(member):
            faults.append(f"{member.path} has no docstring")
        elif member.docstring and member.path not in plugin.handlers.inventory:
            faults.append(f"{member.path} is on no page of docs/api")
    if faults:
        raise PluginError("\n".join(["The reference is incomplete:", *faults]))
