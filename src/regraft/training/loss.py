"""What the losses of all tasks share: their settings, and a user's function in the place of ours."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import Field, field_validator
from torch import Tensor

from regraft.core.errors import CodeError, SettingsError
from regraft.core.settings import IMPORT_PATH, Settings, merge
from regraft.core.user_code import Code, UserFunction

EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")
CHOOSING = ("name", "teacher", "target", "guide")  # They say which loss it is, so no function takes them.


def parse_exponents(options: Mapping[str, Any]) -> dict[str, Any]:
    """YAML takes 1e-3 for a text."""
    return {
        key: float(own) if isinstance(own, str) and EXPONENT.fullmatch(own) else own for key, own in options.items()
    }


class LossSettings(Settings):
    """The `loss.*` settings of one task."""

    function: Code = Field(None, description="Your own loss, as `file.py:name` or `package.module:name`.")
    options: dict[str, Any] = Field({}, description="Keyword arguments for your function or class.")

    @field_validator("options")
    @classmethod
    def _with_numbers(cls, options: dict[str, Any]) -> dict[str, Any]:
        return parse_exponents(options)

    def replaced_by_function(self) -> list[str]:
        """The settings that no longer act when a function is given."""
        return [key for key in type(self).model_fields if key not in LossSettings.model_fields]

    def resolve(self, data: Any, recipe: Any) -> Self:
        """With the defaults that follow from one training set. Refuses what does not fit it."""
        return self

    def overlaid(self, own: Any) -> Self:
        """With one set's own settings, whose short form is a name or a function."""
        if not isinstance(own, Mapping | None):
            own = {"function" if callable(own) or IMPORT_PATH.fullmatch(str(own)) else "name": own}
        own = merge({}, own or {})
        dropped = ("name", "function", "options") if own.get("name") or own.get("function") else ()
        fields = type(self).model_fields
        shared = {fields[key].alias or key: getattr(self, key) for key in self.model_fields_set - {*dropped}}
        return self.parse(merge(shared, own), "loss.")

    def for_function(self) -> Self:
        """The built-in loss's settings go to a function that takes them, with its defaults. Others are refused."""
        if self.function is None:
            return self
        with torch.random.fork_rng([]):
            function, changes = UserFunction("The loss", self.function, self.options), {}
        for key in self.replaced_by_function():
            if getattr(self, key) != type(self).model_fields[key].default and (
                key in CHOOSING or not function.accepts(key)
            ):
                mend = "" if key in CHOOSING else f", which has no argument {key!r}"
                raise SettingsError(f"loss.{key} has no effect with loss.function{mend}.")
            default = getattr(function.parameters.get(key), "default", None)
            if key not in (*self.model_fields_set, *CHOOSING) and isinstance(default, int | float | str):
                changes[key] = default
        return self.updated(changes)


class UserLoss(UserFunction):
    def __init__(self, settings: LossSettings, usual: Sequence[str], further: Sequence[str]) -> None:
        super().__init__("The loss", settings.function, settings.options)
        self._settings = {key: getattr(settings, key) for key in settings.replaced_by_function() if key not in CHOOSING}
        self.bind(usual, [*further, *self._settings])

    def call_checked(self, shape: Sequence[int], meaning: str, **arguments: Any) -> Tensor:
        """Its result, which must be of `shape`: that is, `meaning`."""
        result = self(**self._settings | arguments)
        if not isinstance(result, Tensor) or result.shape != tuple(shape):
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.40}"
            raise CodeError(f"{self.title} must return {meaning}, a tensor of shape {list(shape)}, and gave {found}.")
        learning = torch.is_grad_enabled() and any(getattr(own, "requires_grad", False) for own in arguments.values())
        if learning and not result.requires_grad:
            raise CodeError(
                f"{self.title} gave a tensor with no gradient, so nothing would be learned. Compute it from its "
                "arguments with torch, without `detach` or `item`. For a loss of zero, return `0 * argument.sum()`."
            )
        return result
