"""torch's distributed checkpoints, read with checksums and without running a file's code."""

import io
import pickle
import zipfile
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.utils._pytree import tree_leaves, tree_map_only

from sot.writing import named_failures

INDEX = ".metadata"
"""The file that torch writes once every rank has finished."""

_RECORDS = """Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata
    TensorProperties MetadataIndex StorageMeta _MEM_FORMAT_ENCODING""".split()
_IN_AN_INDEX: dict[tuple[str, str], Any] = {
    **{(metadata.__name__, name): getattr(metadata, name) for name in _RECORDS},
    **{("torch", k): v for k, v in vars(torch).items() if isinstance(v, torch.dtype)},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    (filesystem.__name__, "_StorageInfo"): filesystem._StorageInfo,
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePath
        if (module, name) not in _IN_AN_INDEX:
            raise pickle.UnpicklingError(f"{INDEX} names {module}.{name}, which is not data")
        return _IN_AN_INDEX[module, name]


def read_index(folder: Path) -> dcp.Metadata:
    index = _IndexUnpickler(io.BytesIO((folder / INDEX).read_bytes())).load()
    if not isinstance(index, dcp.Metadata):
        raise ValueError(f"{INDEX} is not a checkpoint's")
    return index


def flat_names(name: str, value: Any) -> list[str]:
    """The entries that a value is stored as. torch takes dicts and lists of tensors apart."""
    return list(flatten_state_dict({name: value})[0])


def leaves(value: Any) -> list[Any]:
    return tree_leaves(value)


def blank(value: Any) -> Any:
    """New containers and tensors, laid out as those of the value, for `read` to fill."""
    return tree_map_only(torch.Tensor, torch.empty_like, value)


def write(state: dict[str, Any], folder: Path) -> None:
    has_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        dcp.save(state, storage_writer=_Writer(folder))
    finally:
        torch.serialization.set_crc32_options(has_checksums)


def read(state: dict[str, Any], folder: Path) -> None:
    dcp.load(state, storage_reader=_Reader(folder), planner=_Planner())


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        with named_failures(Path(self.path)):
            return super().write_data(plan, planner)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return read_index(Path(self.path))

    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        """Each entry is what `torch.save` writes: a zip file, whose checksums torch ignores."""
        file.seek(sinfo.offset)
        data = file.read(sinfo.length)
        if not getattr(sinfo, "transform_descriptors", None):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                has_checksums = any(member.CRC for member in archive.infolist())
                if has_checksums and archive.testzip() is not None:
                    raise ValueError(f"a checksum in {sinfo.relative_path} is wrong")
        return io.BytesIO(data)


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        place = self.mappings[read_item.dest_index.fqn]
        set_element(self.original_state_dict, place, torch.load(value, weights_only=True))
