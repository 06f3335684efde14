"""python -m scripts.coefficients: the polynomials of the special functions' decompositions.

Each interpolates a smooth form of its function at Chebyshev's nodes, in 50 digits, and has the
lowest degree whose error is below a rounding of its dtype.
"""

import json

import mpmath as mp

from torch_dtype_passes.decompositions.special.polynomials import TABLE

ERRORS = {"float32": 2.0**-25, "float64": 2.0**-53}
NODES = 64


def erfcx(u):
    x = 1 / u - mp.mpf("3.75")
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def erfinv_centre(w):
    x = mp.sqrt(1 - mp.exp(-w))
    return mp.erfinv(x) / x


def erfinv_tail(u):
    w = u**-4
    x = mp.sqrt(1 - mp.exp(-w))
    # By its logarithm, since 1 - x is far too small for any number of digits.
    root = mp.findroot(lambda y: mp.log(mp.erfc(y) * (1 + x)) + w, mp.sqrt(w))
    return root / x / mp.sqrt(w)


def lgamma(u):
    x = 1 / u - 3
    return mp.loggamma(x) / ((x - 1) * (x - 2))


def bessel(order):
    return {
        f"i{order}_near": (lambda x: mp.besseli(order, x) * mp.exp(-x) / x**order, 0, 8),
        f"i{order}_far": (lambda u: mp.besseli(order, 1 / u) * mp.exp(-1 / u) / u**0.5, 0, 1 / 8),
    }


# Each function, and the interval of its argument. The decomposition that uses it says what that is.
FUNCTIONS = {
    "erfcx": (erfcx, 0, 1 / 3.75),
    "erfinv_centre": (erfinv_centre, 0, 5),
    "erfinv_tail": (erfinv_tail, 0.19, 0.67),
    "lgamma": (lgamma, 1 / 11, 1 / 4),
    "sine": (lambda square: mp.sinpi(mp.sqrt(square)) / mp.sqrt(square), 0, 1 / 4),
    **bessel(0),
    **bessel(1),
}


def powers_of(series):
    """A sum of Chebyshev polynomials as plain coefficients, the highest power first."""
    total = [mp.mpf(0)] * len(series)
    before, current = [0, 1], [1]  # T(-1) is T(1).
    for weight in series:
        for power, coefficient in enumerate(current):
            total[power] += weight * coefficient
        padded = [*before, 0, 0]
        before, current = current, [2 * c - b for c, b in zip([0, *current], padded, strict=False)]
    return [float(coefficient) for coefficient in reversed(total)]


@mp.workdps(50)
def fit(function, low, high):
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [function(low + (mp.mpf(high) - low) * (1 + mp.cos(a)) / 2) for a in angles]
    series = [
        mp.fdot(values, (mp.cos(k * a) for a in angles)) * (2 if k else 1) / NODES
        for k in range(NODES)
    ]
    smallest, row = min(map(abs, values)), {"interval": [low, high]}
    for dtype, error in ERRORS.items():
        count = next(n for n in range(NODES) if sum(map(abs, series[n:])) < error * smallest)
        row[dtype] = powers_of(series[:count])
    return row


def main():
    rows = (f'"{name}": {json.dumps(fit(*given))}' for name, given in FUNCTIONS.items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
