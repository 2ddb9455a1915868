"""What learning tells the other layers, in a form that needs no torch."""

from pydantic import BaseModel


class Sizing(BaseModel, frozen=True):
    """What a built-in model is made for."""

    input: tuple[int, ...]
    outputs: int


class Scores(BaseModel):
    """How a model did on a test set."""

    accuracy: float | None = None
    """From 0 to 1. None where there is none, as in a regression."""
    loss: float | None = None
    """The loss on the test set."""
    metrics: dict[str, float | None] = {}
    """The scores that `training.metrics` asks for, by name."""

    def named(self) -> dict[str, float]:
        """The scores that there are, the one to show first."""
        scores = {"accuracy": self.accuracy} | self.metrics | {"loss": self.loss}
        return {name: value for name, value in scores.items() if value is not None}

    def headline(self) -> str:
        return next((f"{name} {score_text(name, value)}" for name, value in self.named().items()), "no score")


def score_text(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}" if name == "accuracy" else f"{value:.4g}"
