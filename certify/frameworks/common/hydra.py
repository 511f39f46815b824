"""Recipes that take Hydra's overrides and OmegaConf's interpolation."""

import re
from typing import Any

from certify.config.interpolation import Unresolved, resolve
from certify.config.tree import override_key, read_override
from certify.core.errors import UsageError
from certify.core.maps import Key, find, nested
from certify.core.schema import Config
from certify.core.wording import shown, suggestion
from certify.frameworks.common.recipe import ABSENT, Recipe


class HydraRecipe(Recipe):
    def apply(self, override: str, place: str | None = None) -> None:
        """`key=value`, `+key=value` and `~key`. In the `policy` section, the + may be left out."""
        key, sign = override_key(override), override.lstrip()[:1]
        if find(self.tree, key, ABSENT) is ABSENT and sign != "+" and not self.may_add(key, sign):
            siblings = find(self.tree, key[:-1])
            known = [*siblings] if isinstance(siblings, dict) else []
            hint = suggestion(key[-1], known) or suggestion(
                key[0], {*self.tree, *self.policy, *Config.model_fields} - {key[0]}
            )
            raise UsageError(
                f"{place or f'Override {shown(override)}'}: neither the recipe nor certify has the "
                f"key {shown('.'.join(key))}.{hint} To add a key, start it with +."
            )
        name, _, text = override.partition("=")
        if sign == "~":
            self.remove(key, noted=place is None)
        elif text.startswith(("{", "[")) and place and key[0] not in self.policy + self.others:
            self.change(nested(key, text), {key: place}, noted=False)  # Only Hydra need parse it.
        else:
            if text.startswith(("{", "[")):  # Hydra, unlike YAML, needs no space after a colon.
                override = f"{name}=" + re.sub(r"([{,]\s*[\w.-]+):(?=\S)", r"\1: ", text)
            self.change(*read_override(override, place), noted=place is None)

    def may_add(self, key: Key, sign: str) -> bool:
        return sign != "~" and key[0] in self.policy

    def removal(self, key: str) -> str:
        return f"Override it: '~{key}'."

    def value(self, key: Key) -> Any:
        value = find(self.tree, key)
        if "${" not in str(value) and value != "???":
            return value
        try:
            return resolve(self.tree, key)
        except Unresolved as error:
            dotted = ".".join(key)
            raise UsageError(
                f"{self.place(key)}: {dotted}={shown(value)} cannot be resolved: "
                f"{str(error).rstrip('.')}. Mend it, or override {dotted}."
            ) from None
