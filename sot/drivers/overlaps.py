"""Find writes that another input would see, which code that reorders kernels must not meet."""

from collections.abc import Container, Sequence

import torch

from sot.refusals import Refusal

REFUSAL = Refusal("aliased-inputs", "an input that is written shares its memory")


def hides_a_write(tensors: Sequence[torch.Tensor], written: Container[int]) -> bool:
    """Whether the storage at one of these positions overlaps that of any other tensor."""
    storages = enumerate(tensor.untyped_storage() for tensor in tensors)
    end = written_end = 0
    for start, nbytes, at in sorted([(s.data_ptr(), s.nbytes(), at) for at, s in storages]):
        if nbytes and start < (end if at in written else written_end):
            return True
        end = max(end, start + nbytes)
        if at in written:
            written_end = max(written_end, start + nbytes)
    return False
