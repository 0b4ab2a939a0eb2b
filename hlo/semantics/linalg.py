"""Fourier transforms and factorisations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlo.semantics.rule import Rules, Site, function
from hlo.semantics.values import Array, Unsupported

_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}


def _fft(site: Site, x: Array) -> Any:
    lengths = site.ints("fft_length")
    return _TRANSFORMS[site.attributes["fft_type"]](x, lengths, range(-len(lengths), 0))


def adjoint(x: Array) -> Array:
    return x.swapaxes(-1, -2).conj()


def cholesky(a: Array, lower: bool) -> Array:
    """Reads one triangle. A matrix that is not positive definite gives NaN throughout."""
    a = a if lower else adjoint(a)
    factor = np.zeros_like(a)
    for j in range(a.shape[-1]):
        column = a[..., j:, j : j + 1] - factor[..., j:, :j] @ adjoint(factor[..., j : j + 1, :j])
        factor[..., j:, j : j + 1] = column / np.sqrt(column[..., :1, :].real)
    factor[np.isnan(factor).any((-1, -2))] = np.nan
    return factor if lower else adjoint(factor)


def _triangular_solve(site: Site, a: Array, b: Array) -> Array:
    lower, left = site.flag("lower"), site.flag("left_side")
    transpose = site.attributes.get("transpose_a", "NO_TRANSPOSE")
    if transpose not in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"):
        raise Unsupported(f"triangular-solve with transpose_a={transpose}")
    if transpose == "ADJOINT":
        a = a.conj()
    if (transpose != "NO_TRANSPOSE") == left:  # x a = b is the same as a^T x^T = b^T.
        a, lower = a.swapaxes(-1, -2), not lower
    x = (b if left else b.swapaxes(-1, -2)).copy()
    size = a.shape[-1]
    rows = range(size) if lower else reversed(range(size))
    for i in rows:
        row, solved = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, size)
        x[..., row, :] -= a[..., row, solved] @ x[..., solved, :]
        if not site.flag("unit_diagonal"):
            x[..., row, :] /= a[..., row, row]
    return x if left else x.swapaxes(-1, -2)


RULES: Rules = {
    "cholesky": function(lambda site, a: cholesky(a, site.flag("lower"))),
    "fft": function(_fft),
    "triangular-solve": function(_triangular_solve),
}
