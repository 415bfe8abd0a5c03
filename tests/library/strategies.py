import torch
from hypothesis import strategies as st

from fp8dist.recipe import E4M3, E5M2, ROW, ROW_BLOCK, SQUARE_BLOCK, WHOLE

sizes = st.sampled_from([1, 2, 15, 16, 17, 127, 128, 129, 256, 300])
tiles = st.sampled_from([WHOLE, ROW, ROW_BLOCK, SQUARE_BLOCK])
formats = st.sampled_from([E4M3, E5M2])
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@st.composite
def matrices(draw, rows=sizes, columns=sizes, dtypes=dtypes, finite=True):
    """Any layout and magnitude, with rows and columns of unequal size and some exact zeros."""
    shape, dtype = (draw(rows), draw(columns)), draw(dtypes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    for spread in ((shape[0], 1), (1, shape[1])):
        values *= 2.0 ** torch.randint(-draw(st.sampled_from([0, 8])), 1, spread, generator=generator)
    values *= torch.rand(shape, generator=generator) >= draw(st.sampled_from([0, 0, 0.5, 1]))
    if values.any():
        info = torch.finfo(dtype)
        values *= draw(st.sampled_from([1, 448, 1e-3, info.max, info.tiny * 64])) / values.abs().max()
    values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    if not finite and values.numel():
        values[-1, 0] = draw(st.sampled_from([0, float("inf"), -float("inf"), float("nan")]))
    layout = draw(st.sampled_from(["contiguous", "transposed", "sliced"]))
    if layout == "transposed":
        return values.t().contiguous().t()
    return torch.cat([values, values], 1)[:, shape[1] :] if layout == "sliced" else values
