"""Lowers a float32 model to half: measure, rule out hazards, search, and apply the plan.

y = linear(x, w)        ->      y16 = linear(cast(x, float16), w16)    # reason: precision
z = y * 1e5                     z = cast(y16, float32) * 1e5           # stays: out of range
"""
