"""Settings as plain data, in the schema of the TOML recipes."""

import dataclasses
from typing import Any, NoReturn

from ppl_mlp.inference.names import METHODS
from ppl_mlp.likelihoods import LIKELIHOODS, by_task
from ppl_mlp.likelihoods.scale_priors import SCALE_PRIORS
from ppl_mlp.models.mlp import MODELS
from ppl_mlp.models.priors import PRIORS
from ppl_mlp.storage.labels import kind_of

_REGISTRIES: tuple[Any, ...] = (MODELS, METHODS, LIKELIHOODS, PRIORS, SCALE_PRIORS)
_NAMES = {cls: name for registry in _REGISTRIES for name, cls in registry.classes.items()}


@dataclasses.dataclass(frozen=True)
class NamedMethod:
    """Stands for a method that holds a user's code, of which only a `description` was saved."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def run(self, target: Any, **_: Any) -> NoReturn:
        raise ValueError(f"Only the name of {self.description} was saved; pass the method itself.")


def is_listed(settings: Any) -> bool:
    return type(settings) in _NAMES


def holds_code(model: Any) -> bool:
    """Say whether any part of a model is a user's own."""
    try:
        plain(model)
    except ValueError:
        return True
    return False


def plain(settings: Any) -> Any:
    """Return `settings` as plain data, which `Registry.parse` turns back into them."""
    if tasks := by_task(settings):
        return {column: plain(own) for column, own in tasks.items()}
    if is_listed(settings):
        options = {f.name: plain(getattr(settings, f.name)) for f in dataclasses.fields(settings)}
        return {"name": _NAMES[type(settings)], **options}
    if isinstance(settings, tuple | list):
        return tuple(map(plain, settings))
    if isinstance(settings, str | int | float | None) or kind_of(settings):
        return settings
    raise ValueError(
        f"{type(settings).__name__} is a class of your own, which cannot be saved as part of an "
        "MLP. Write the model as a Pyro function instead."
    )
