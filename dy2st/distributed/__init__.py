"""Static programs for models whose tensors are spread over ranks."""

from dy2st.distributed.checkpoints import CheckpointError
from dy2st.distributed.model import DistModel, to_static
from dy2st.distributed.programs import DistProgram, get_dist_attr, get_program

__all__ = [
    "CheckpointError",
    "DistModel",
    "DistProgram",
    "get_dist_attr",
    "get_program",
    "to_static",
]
