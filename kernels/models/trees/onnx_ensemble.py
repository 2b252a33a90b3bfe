"""Reads an ONNX graph that is one tree ensemble, as scikit-learn's converter and CatBoost export it."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.description import UnsupportedError
from warptape.kernels.models.trees.forest import (
    LEAF,
    Forest,
    Link,
    Tree,
    build_forest,
    check_outputs,
    constant_tree,
)
from warptape.kernels.models.trees.thresholds import at_most, below, edges_of_values

_CLASSIFIER, _REGRESSOR = "TreeEnsembleClassifier", "TreeEnsembleRegressor"
_LINKS = {"NONE": Link.IDENTITY, "LOGISTIC": Link.LOGISTIC, "SOFTMAX": Link.SOFTMAX}
_CATBOOST_LINKS = {
    "Poisson": Link.EXPONENTIAL,
    "Tweedie": Link.EXPONENTIAL,
    "MultiClassOneVsAll": Link.LOGISTIC,
}
"""The losses whose link its export gets wrong."""
_TYPES: dict[int, type] = {TensorProto.FLOAT: np.float32, TensorProto.DOUBLE: np.float64}
_MODES = (b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT", b"BRANCH_EQ", b"BRANCH_NEQ")
_LEAF, _AT_MOST, _BELOW, _AT_LEAST, _OVER, _EQUAL, _UNEQUAL = range(7)

Attributes = dict[str, Any]


def recognises(file: bytes) -> bool:
    return b"TreeEnsemble" in file and b"ai.onnx.ml" in file


def read(file: bytes) -> Forest:
    try:
        model = onnx.load_model_from_string(file)
    except DecodeError:
        raise ValueError("it is not whole ONNX") from None
    graph = model.graph
    ensembles = [node for node in graph.node if node.op_type.startswith("TreeEnsemble")]
    if [node.op_type for node in ensembles] not in ([_CLASSIFIER], [_REGRESSOR]):
        found = ", ".join(sorted({node.op_type for node in ensembles}))
        raise UnsupportedError(
            f"its graph must have one {_REGRESSOR} or {_CLASSIFIER}, and has {len(ensembles)} of {found}"
        )
    (ensemble,) = ensembles
    width, dtype = _input_of(graph, ensemble)
    _check_is_output(graph, ensemble.output[-1])
    attributes = _attributes(ensemble)
    transform, aggregate = (
        attributes.get(key, default).decode()
        for key, default in (("post_transform", b"NONE"), ("aggregate_function", b"SUM"))
    )
    if transform not in _LINKS:
        raise UnsupportedError(f"the post_transform {transform} is not supported")
    if aggregate not in ("SUM", "AVERAGE"):
        raise UnsupportedError(f"the aggregate_function {aggregate} is not supported")

    nodes = _Nodes(attributes)
    link = _CATBOOST_LINKS.get(_catboost_loss(model), _LINKS[transform])
    weights, bases, link = _leaves(attributes, nodes, ensemble.op_type == _CLASSIFIER, link)
    trees = nodes.trees(dtype)
    weights /= len(trees) if aggregate == "AVERAGE" else 1
    by_output = [[constant_tree(base)] for base in bases]
    for span, tree in trees:
        for output in np.flatnonzero(weights[span].any(axis=0)):
            values = np.where(tree.left == LEAF, weights[span, output], tree.values)
            by_output[output].append(tree._replace(values=values))
    # skl2onnx leaves out the way that a tree sends missing values, so any score for one would be a guess.
    takes_nulls = model.producer_name != "skl2onnx" or any(
        attributes.get("nodes_missing_value_tracks_true", ())
    )
    return build_forest(by_output, link, width, takes_nulls=takes_nulls)


def check_can_be_run_as_written(model: onnx.ModelProto) -> None:
    if (loss := _catboost_loss(model)) in _CATBOOST_LINKS:
        raise WarptapeError(
            f"CatBoost's export of the loss {loss} has the wrong link, which only warptape's own kernels "
            "put right: leave out its providers"
        )


def _catboost_loss(model: onnx.ModelProto) -> str:
    """Empty for other trainers. It exports several targets as if they were classes, which is refused."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if model.producer_name != "CatBoost" or "params" not in notes:
        return ""
    loss: str = json.loads(notes["params"]).get("loss_function", {}).get("type", "")
    if loss.startswith(("Multi", "RMSEWithUncertainty")) and not loss.startswith("MultiClass"):
        raise WarptapeError(f"CatBoost's export of the loss {loss} is wrong: train a model for each target")
    return loss


def _attributes(node: onnx.NodeProto) -> Attributes:
    values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    tensors = {name: value for name, value in values.items() if name.endswith("_as_tensor")}
    return values | {name.removesuffix("_as_tensor"): numpy_helper.to_array(x) for name, x in tensors.items()}


def _type_after(node: onnx.NodeProto, place: str) -> type:
    """Raises unless the node passes its values on."""
    if node.op_type in ("Identity", "ZipMap"):
        return np.float64
    if node.op_type == "Cast" and (target := _attributes(node)["to"]) in _TYPES:
        return _TYPES[target]
    raise UnsupportedError(f"the operator {node.op_type} {place} its trees is not supported")


def _input_of(graph: onnx.GraphProto, ensemble: onnx.NodeProto) -> tuple[int, type]:
    """The width of a row, and the narrowest type that it passes through."""
    name, types = ensemble.input[0], []
    for node in reversed(graph.node):
        if name in node.output:
            types.append(_type_after(node, "before"))
            name = node.input[0]
    tensor = {entry.name: entry for entry in graph.input}[name].type.tensor_type
    if tensor.elem_type not in _TYPES or not (tensor.shape.dim and tensor.shape.dim[-1].dim_value):
        raise UnsupportedError("its input must be rows of floats or doubles, of a stated width")
    is_rounded = np.float32 in (*types, _TYPES[tensor.elem_type])
    return tensor.shape.dim[-1].dim_value, np.float32 if is_rounded else np.float64


def _check_is_output(graph: onnx.GraphProto, scores: str) -> None:
    """What becomes of a classifier's labels is of no account."""
    names = {scores}
    for node in graph.node:
        if names.intersection(node.input):
            _type_after(node, "after")
            names.update(node.output)
    if names.isdisjoint(entry.name for entry in graph.output):
        raise UnsupportedError("its trees' scores are not among its outputs")


class _Nodes:
    """Those of all the trees, in order of tree and then of id."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes
        keys = _keys(attributes["nodes_treeids"], attributes["nodes_nodeids"])
        self._order = np.argsort(keys)
        self.keys = keys[self._order]

    def find(self, keys: Ints) -> Ints:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        if (self.keys[places] != keys).any():
            raise ValueError("it refers to a node that it lacks")
        return places

    def trees(self, dtype: type) -> list[tuple[slice, Tree]]:
        """Each with its nodes' places. The leaves have no values yet."""
        attributes = self._attributes
        if unknown := set(attributes["nodes_modes"]).difference(_MODES):
            raise UnsupportedError(f"the mode {min(unknown).decode()} of a split is not supported")
        modes = self._sorted(list(map(_MODES.index, attributes["nodes_modes"])), np.int64)
        limits = self._sorted(attributes["nodes_values"], np.float64)
        inputs = self._sorted(attributes["nodes_featureids"], np.int64)
        tracks_true = attributes.get("nodes_missing_value_tracks_true") or np.zeros(len(modes))
        nulls_are_true = self._sorted(tracks_true, np.bool_) | (modes == _UNEQUAL)
        is_split, tree_ids = modes != _LEAF, self.keys >> 32
        if_true, if_false = (
            self.find(np.where(is_split, _keys(tree_ids, self._sorted(attributes[key], np.int64)), self.keys))
            for key in ("nodes_truenodeids", "nodes_falsenodeids")
        )
        true_is_right = np.isin(modes, (_AT_LEAST, _OVER, _EQUAL))
        left, right = np.where(true_is_right, [if_false, if_true], [if_true, if_false])
        values = np.where(np.isin(modes, (_BELOW, _AT_LEAST)), below(limits, dtype), at_most(limits, dtype))
        nulls_go_right = nulls_are_true == true_is_right

        trees = []
        for first, stop in pairwise([0, *np.flatnonzero(np.diff(tree_ids)) + 1, len(modes)]):
            span = slice(first, stop)
            children = (np.where(is_split[span], child[span] - first, LEAF) for child in (left, right))
            own_left, own_right = children
            equalities = np.flatnonzero(modes[span] >= _EQUAL).tolist()
            edges = {split: edges_of_values(limits[span][[split]], dtype) for split in equalities}
            tree = Tree(own_left, own_right, inputs[span], values[span], nulls_go_right[span], edges)
            trees.append((span, tree))
        return trees

    def _sorted(self, values: Any, dtype: type) -> NDArray[Any]:
        if len(values) != len(self._order):
            raise ValueError("its lists of nodes differ in length")
        return np.array(values, dtype)[self._order]


def _keys(tree_ids: Any, node_ids: Any) -> Ints:
    return np.array(tree_ids, np.int64) << 32 | np.array(node_ids, np.int64)


def _leaves(
    attributes: Attributes, nodes: _Nodes, is_classifier: bool, link: Link
) -> tuple[Floats, Floats, Link]:
    """The weights by node and score, each score's base value, and the link that goes with them."""
    prefix = "class" if is_classifier else "target"
    labels = attributes.get("classlabels_int64s") or attributes.get("classlabels_strings", ())
    count = check_outputs(len(labels) if is_classifier else attributes["n_targets"])
    columns = np.array(attributes[f"{prefix}_ids"], np.int64)
    if ((columns < 0) | (columns >= count)).any():
        raise ValueError("a leaf adds to a score that it lacks")
    places = nodes.find(_keys(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"]))
    weights = np.zeros((len(nodes.keys), count))
    np.add.at(weights, (places, columns), np.array(attributes[f"{prefix}_weights"], np.float64))
    given_bases = np.array(attributes.get("base_values", ()), np.float64)
    bases = np.broadcast_to(given_bases if len(given_bases) else 0.0, count)
    if not (is_classifier and count == 2):
        return weights, bases, link
    # Two classes give one score, the second's. Where only one has weights, they are the second's by custom.
    binary_link = Link.LOGISTIC if link is Link.SOFTMAX else link
    if len(set(columns)) == 1:
        return weights[:, columns[:1]], bases[1:], binary_link
    if link is Link.SOFTMAX:
        return np.diff(weights), np.diff(bases), binary_link
    return weights[:, 1:], bases[1:], link
