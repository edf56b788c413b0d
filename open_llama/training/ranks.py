"""Work that one rank does for all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed
from accelerate.utils import broadcast_object_list
from transformers.dynamic_module_utils import init_hf_modules

from open_llama.errors import UserError

Result = TypeVar("Result")


def from_first_rank(args: Any, work: Callable[[], Result]) -> Result:
    """Do `work` on rank 0. Every rank gets its result, or its `UserError`."""
    if args.world_size == 1:
        return work()
    outcome: list[Any] = [None]
    if args.process_index == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[0] = error
    init_hf_modules()  # where a tokenizer with code of its own is unpickled from
    broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def leaving_together(args: Any) -> Iterator[None]:
    """After a success, close the process group that `args` opened."""
    yield
    if args.world_size > 1:
        torch.distributed.destroy_process_group()
