"""The processes of one `torchrun`. Without it there is a single rank, and nothing here has any effect."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from coldrank.errors import DeviceError

Value = TypeVar("Value")


@contextmanager
def joining(device: torch.device) -> Iterator[None]:
    """Joins the other ranks, over NCCL with a GPU each, or over Gloo."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        yield
        return
    if device.type == "cuda":
        local = int(os.environ.get("LOCAL_RANK", 0))
        if local >= (gpus := torch.cuda.device_count()):
            raise DeviceError(f"each rank needs a GPU, and this machine has {gpus}; lower torchrun's --nproc-per-node")
        torch.cuda.set_device(local)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def from_all(value: Value) -> list[Value]:
    """Every rank's value, in their order."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def from_first(make: Callable[[], Value]) -> Value:
    """What the first rank makes. The others may not even see its disk."""
    box: list[Any] = [make() if rank() == 0 else None]
    if count() > 1:
        distributed.broadcast_object_list(box)
    return box[0]  # type: ignore[no-any-return]


def stacked(*tensors: Tensor) -> Sequence[Tensor]:
    """Each tensor with the other ranks' rows after one another. They share a length, which may differ by rank."""
    if count() == 1:
        return tensors

    def gathered(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(count())]
        distributed.all_gather(parts, tensor)
        return parts

    lengths = torch.cat(gathered(torch.tensor([len(tensors[0])], device=tensors[0].device))).tolist()
    padded = (torch.cat([each, each.new_zeros(max(lengths) - len(each), *each.shape[1:])]) for each in tensors)
    return [torch.cat([part[:n] for part, n in zip(gathered(each), lengths, strict=True)]) for each in padded]


class _Shared(nn.Module):
    """It owns just the parameters whose gradients are to be averaged, and computes whichever loss it is handed."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.shared = nn.ParameterList(each for each in parameters if each.numel())

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


def averaging(parameters: Sequence[nn.Parameter]) -> Callable[[Callable[[], Tensor]], Tensor]:
    """A way to compute a loss so that its backward pass averages these parameters' gradients over the ranks."""
    if count() == 1:
        return lambda loss: loss()
    return DistributedDataParallel(_Shared(parameters), static_graph=True)  # which allows parameters that go unused
