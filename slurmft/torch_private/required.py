"""The private names of torch that the checkpoint engine and the trainer cannot do without.

Importing this module never fails. `check` runs before any work, and names all that are missing.
"""

import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from slurmft.errors import InputError

NAMES: list[tuple[str, str]] = []
"""Each owner, as `module:class`, with an attribute of it or of its instances."""


def _name(owner: str, name: str) -> str:
    NAMES.append((owner, name))
    return name


def _getter(owner: str, *names: str) -> Callable[[Any], Any]:
    return attrgetter(*(_name(owner, name) for name in names))


version = _getter("torch:Tensor", "_version")
foreach_multiply = _getter("torch:", "_foreach_mul_")

local_tensor = _getter("torch.distributed.tensor:DTensor", "_local_tensor")
dtensor_spec = _getter("torch.distributed.tensor:DTensor", "_spec")
SPLIT_FACTOR = _name("torch.distributed.tensor:placement_types._StridedShard", "split_factor")

module_apply = _getter("torch.nn:Module", "_apply")
module_children = _getter("torch.nn:Module", "_modules")
module_tensors = _getter(
    "torch.nn:Module", "_parameters", "_buffers", "_non_persistent_buffers_set"
)
module_save_hooks = _getter("torch.nn:Module", "_state_dict_pre_hooks", "_state_dict_hooks")
module_load_hooks = _getter(
    "torch.nn:Module", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)
MODULE_SAVE_METHOD = _name("torch.nn:Module", "_save_to_state_dict")
MODULE_LOAD_METHOD = _name("torch.nn:Module", "_load_from_state_dict")

optimizer_hooks = _getter(
    "torch.optim:Optimizer",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)

# torchdata's StatefulDataLoader inherits both from torch's.
LOADER_ITERATOR = _name("torch.utils.data:DataLoader", "_iterator")
LOADER_NEW_ITERATOR = _name("torch.utils.data:DataLoader", "_get_iterator")
INDEX_SAMPLER = _name("torch.utils.data:DataLoader", "_index_sampler")
LOADER_ITERATOR_CLASS = _name("torch.utils.data.dataloader:", "_BaseDataLoaderIter")
DATASET_KIND = _name("torch.utils.data:", "_DatasetKind")
# These are set on instances only, and torchdata need not be installed, so they are not checked.
LOADER_FINISHED = "_iterator_finished"  # a key of torchdata's state
LOADER_LENGTH_ASKED = "_IterableDataset_len_called"
LOADER_ITERATOR_UNUSED = "_initial_iter_for_state_dict"

# What torch's wrappers add to a module's keys. These are not checked: under another name a wrapper
# would stay in the keys, and a checkpoint without it would be refused as a mismatch.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
CHECKPOINTED_HOOK = "ActivationWrapper._post_state_dict_hook"


def check() -> None:
    """A module that nobody has imported is passed over, since the state has none of its objects."""
    missing = [
        f"{owner.rstrip(':').replace(':', '.')}.{name}"
        for owner, name in NAMES
        if owner.partition(":")[0] in sys.modules and not _exists(owner, name)
    ]
    if missing:
        raise InputError(
            f"slurmft cannot work with torch {torch.__version__}, which lacks "
            f"{', '.join(missing)}: install a version that docs/running.md lists"
        )


def _exists(owner: str, name: str) -> bool:
    """torch declares the attributes of instances by annotations on their class."""
    try:
        found = pkgutil.resolve_name(owner)
    except AttributeError:
        return False
    return hasattr(found, name) or name in getattr(found, "__annotations__", ())
