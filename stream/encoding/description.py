"""An output's published schema: its fields, and the formulas that give them."""

from typing import Any

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.spec import FeatureSet, length_text


def header_fields(schema: RowSchema) -> list[dict[str, Any]]:
    """Those before the columns."""
    names = ["symbol", "venue", "ts", "received_ts", "seq", "flags", *["bar_start"] * schema.on_bars]
    return [
        {
            "name": name,
            "type": "string" if name in ("symbol", "venue") else "int64",
            "nullable": name in ("venue", "received_ts", "bar_start"),
        }
        for name in names
    ]


def describe(schema: RowSchema, features: FeatureSet | None = None) -> dict[str, Any]:
    """Ready for JSON. Without the features it has only names and types."""
    columns = [{"name": name, "type": schema.dtype, "nullable": True} for name in schema.columns]
    description = {"output": schema.name, "feature_set": schema.feature_set}
    fields = header_fields(schema) + columns
    if features is None:
        return description | {"fields": fields}
    spec = next(output for output in features.outputs if output.name == schema.name)
    origins = {name: {"feature": name, "formula": formula} for name, formula in spec.features.items()}
    origins |= {model.name: {"model": model.name} for model in spec.models}
    for name, column in zip(schema.columns, columns, strict=True):
        # A grid or a function of several results adds to its feature's name.
        while name and name not in origins:
            name = name.rpartition("_")[0]
        column |= origins.get(name, {})
    return description | {
        "on": spec.on,
        "bar": spec.bar_text,
        **{key: getattr(spec, key) for key in ("empty_bars", "when") if getattr(spec, key)},
        "conflate": length_text(spec.conflate_ns) if spec.conflate_ns else None,
        "calendar": features.calendar,
        "fields": fields,
        "functions": dict(features.functions),
        "models": {
            model.name: {key: getattr(model, key) for key in ("inputs", "window", "mode", "on")}
            for model in spec.models
        },
    }
