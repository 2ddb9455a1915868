"""The names that a user's own data set gives its labels, as torchvision's do in `classes`."""

from torch.utils.data import ConcatDataset, Subset

from difffl.node.config.sections import label_key
from difffl.node.data.pool import Samples
from difffl.node.errors import Mistake, listing


def class_names(*data_sets: Samples) -> tuple[str, ...] | None:
    """Refuses data sets in which one label means different classes."""
    lists = sorted((names for each in data_sets for names in _lists(each)), key=len, reverse=True)
    for names in lists:
        if names != lists[0][: len(names)]:
            both = f"[{listing(lists[0])}] and [{listing(names)}]"
            raise Mistake(f"the data sets list different classes, {both}, so one label means two things")
    return lists[0] if lists else None


def _lists(samples: Samples) -> list[tuple[str, ...]]:
    if isinstance(samples, Subset):
        return _lists(samples.dataset)
    if isinstance(samples, ConcatDataset):
        return [names for each in samples.datasets for names in _lists(each)]
    names = getattr(samples, "classes", None)
    if not isinstance(names, list | tuple) or not names or not all(isinstance(each, str) for each in names):
        return []
    if (relabel := getattr(samples, "target_transform", None)) and any(
        isinstance(label := relabel(at), int) and label != at for at in range(len(names))
    ):
        return []  # The user has put the labels in an order of their own.
    return [tuple(map(label_key, names))]
