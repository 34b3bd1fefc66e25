"""The registry of components that a config selects by name, such as backbones and losses."""

from collections.abc import Mapping
from typing import Any

import jax

from pdfnet_jax.models.source_hash import hash_source

SOURCE_HASHES_KEY = "source_hashes"  # Stored in run directories and in a model's provenance.


class Registry[Component](dict[str, Component]):
    """The built-in and custom components of one category, by name.

    Attributes:
        category: The component type, such as "backbone", as in `register_backbone`.
        built_in_names: The names that cannot be registered again.
        source_hashes: The hash of each custom component's code when it was registered, by name.
    """

    replacement_count = 0
    """The number of replacements in all registries. Caches keyed by name include it in the key."""

    def __init__(self, category: str, built_ins: Mapping[str, Component]) -> None:
        super().__init__(built_ins)
        self.category, self.built_in_names = category, frozenset(built_ins)
        self.source_hashes: dict[str, str] = {}

    def register(self, name: str, component: Component, source: object = None) -> None:
        """Add a custom component, or replace one, as when a notebook cell is rerun.

        Args:
            name: The config value that selects it.
            component: The registry's entry.
            source: The user's module or function, if `component` only wraps it.

        Raises:
            ValueError: If `name` is that of a built-in component.
        """
        if name in self.built_in_names:
            raise ValueError(f"invalid `name`: {name!r} is reserved for a built-in {self.category}")
        if name in self:
            Registry.replacement_count += 1
            jax.clear_caches()  # Their keys identify a component only by its name.
        self[name] = component
        self.source_hashes[name] = hash_source(component if source is None else source)

    def validate_name(self, name: str) -> None:
        """Raise a ValueError unless `name` is registered."""
        if name not in self:
            raise ValueError(
                f"unknown {self.category}: expected one of {', '.join(self)}, got {name!r}; "
                f"register a custom one with pdfnet_jax.register_{self.category}"
            )


def select_source_hashes(selections: Mapping[str, tuple[Registry, str]]) -> dict[str, str]:
    """Return the custom components' source hashes, given a registry and a name per config key."""
    return {
        key: registry.source_hashes[name]
        for key, (registry, name) in selections.items()
        if name in registry.source_hashes
    }


def find_changed_sources(provenance: Mapping[str, Any], hashes: Mapping[str, str]) -> list[str]:
    """Return the config keys in `hashes` for which `provenance` records another source hash."""
    stored_hashes = provenance.get(SOURCE_HASHES_KEY, {})
    return [key for key, value in hashes.items() if stored_hashes.get(key, value) != value]
