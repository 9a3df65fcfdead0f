"""The private torch APIs that backends use. Each has a test that runs on every release."""

import torch

set_grad_enabled = torch._C._set_grad_enabled


def lookup_compiler(name: str):  # type: ignore[no-untyped-def]
    from torch._dynamo import lookup_backend  # slow to import

    return lookup_backend(name)


def compiler_names() -> list[str]:
    return list(torch.compiler.list_backends(exclude_tags=()))
