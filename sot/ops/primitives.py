"""The operators that others decompose into under `IrMode.PRIM`."""

from sot.ops import operators

PRIMITIVES = operators("""
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg reciprocal abs sign maximum minimum
    pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar sqrt rsqrt exp log sin cos tanh sigmoid erf

    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
    eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar
    bitwise_and.Tensor bitwise_or.Tensor bitwise_not where.self

    sum.dim_IntList mean.dim amax max max.dim

    view _unsafe_view permute expand squeeze.dims unsqueeze slice.Tensor select.int
    split_with_sizes cat clone _to_copy alias detach

    gather scatter_add index_select index_add index.Tensor index_put slice_scatter select_scatter

    full full_like scalar_tensor arange
""")
