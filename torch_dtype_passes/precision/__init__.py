"""Lowers a float32 program to half: measure, rule out, search, and rewrite.

    y = linear(x, w)        ->      y16 = linear(cast(x, float16), w16)    # reason: precision
    z = y * 1e5                     z = cast(y16, float32) * 1e5           # stays: out of range

Precondition: the program is promoted and functional.
"""
