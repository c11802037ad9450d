"""Polynomials that the CPU and the GPU both evaluate, highest power first."""

# The normal distribution's tail beyond a is e^(-a^2 / 2) * P((a - 3) / (a + 3)) / (a + 3). P is a
# least-squares fit of the relative error at Chebyshev nodes of [0, 15].
NORMAL_TAIL = (
    5.39140638e-05,
    -0.000199858638,
    -0.000946387008,
    0.00101402507,
    0.00693642441,
    -0.0104616899,
    -0.0472579263,
    0.230017647,
    -0.50933218,
    0.729083717,
)
