"""The functions that look ahead, as `warptape features` lists them. No feature can call them."""

from warptape.kernels.features.catalogue import Entry

_FORWARD = {
    "return": "The return of x from now until the horizon",
    "direction": "The sign of x's change by the horizon: 1, 0 or -1",
    "value": "The value of x at the horizon",
    "diff": "The change of x by the horizon",
    "max": "The greatest of x's steps up to the horizon",
    "min": "The least of x's steps up to the horizon",
    "sum": "The sum of x's steps up to the horizon",
    "volatility": "The realised volatility of x up to the horizon",
}
_GROUP, _ONLY = "Labels", "It looks ahead, so only a label can use it."

LABEL_ENTRIES = (
    *(
        Entry(
            f"forward_{measure}(x, horizon, delay=0)",
            _GROUP,
            means=f"{means}. {_ONLY}",
            example=f"forward_{measure}(mid, ['1s', '5s'])",
        )
        for measure, means in _FORWARD.items()
    ),
    Entry(
        "triple_barrier(x, horizon, upper, lower=upper, delay=0)",
        _GROUP,
        means=f"The barrier that x first reaches, as `touch`, with its `returns` and `seconds`. {_ONLY}",
        example="triple_barrier(mid, '1m', 0.002).touch",
    ),
)
