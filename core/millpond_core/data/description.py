"""What a table says of itself."""

from typing import Any, NamedTuple

from millpond_core.data.spec import Spec
from millpond_core.data.tree import nest


class Description(NamedTuple):
    """Has a table's settings, its spec if that is known, and notes on a dataset that it loaded."""

    settings: dict[str, Any]
    spec: Spec | None
    dataset: dict[str, str]

    def for_users(self) -> dict[str, Any]:
        """Returns what `describe` does."""
        spec = self.spec
        return {
            "settings": self.settings,
            "spec": nest(spec.fields) if spec else None,
            "state_spec": nest(spec.state) if spec and spec.state else None,
            "dataset": self.dataset or None,
        }
