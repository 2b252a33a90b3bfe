"""Files from `torch.export`. What is refused needs no PyTorch; the rest skips without it."""

import contextlib
import io
import json
import os
import pickle
import sys
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.models import EXPORT_WINDOW, EXPORTS, exported, trainers_scores
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.runtimes.torch_archive import plain_copy
from warptape.stream.models import completed, serving_of

ARCHIVE = (EXPORTS / "torch_cnn.pt2").read_bytes()
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
ROWS = np.random.default_rng(0).normal(size=(30, 3))
MARK = "__import__('os').mkdir('ran')"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def scores_of(file, rows=ROWS, size=None, **keys):
    spec = completed(ModelSpec("score", file, **{"inputs": ("a", "b", "c")} | keys))
    scorer = serving_of(spec).kind.open_scorer(spec, "cpu")
    batches = np.split(rows, range(size, len(rows), size)) if size else [rows]
    return np.concatenate([scorer.score(np.zeros(len(batch), np.int32), batch) for batch in batches])


def zipped(entries, compression=ZIP_STORED):
    with ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def entries_of(file):
    with ZipFile(io.BytesIO(file)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


ENTRIES = entries_of(ARCHIVE)


class Mark:
    """Unpickling it makes the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def changed(name, old, new, **others):
    assert old.encode() in ENTRIES[name]
    return zipped(ENTRIES | {name: ENTRIES[name].replace(old.encode(), new.encode(), 1)} | others)


PICKLED = zipped({"data.pkl": pickle.dumps(Mark(), 2), "version": b"3\n"})
WITH_CODE = {
    "mkdir' among its sample inputs": zipped(ENTRIES | {"data/sample_inputs/model.pt": PICKLED}),
    "a pickled weight": changed(
        WEIGHTS, '"use_pickle": false', '"use_pickle": true', **{"data/weights/weight_0": PICKLED}
    ),
    "the entry 'data/weights/model.pt'": zipped(ENTRIES | {"data/weights/model.pt": PICKLED}),
    "mkdir.* in its graph": changed(PROGRAM, '"expr_str": "', f'"expr_str": "{MARK} or '),
}
"""Each of these makes its mark when PyTorch loads it."""
REFUSED = WITH_CODE | {
    "the entry 'data/aotinductor": zipped(ENTRIES | {"data/aotinductor/model/model.so": b""}),
    "the entry 'data/constants/opaque_obj_0'": zipped(ENTRIES | {"data/constants/opaque_obj_0": b""}),
    "'torch.os.mkdir' in its graph": changed(PROGRAM, "torch.ops.aten.relu.default", "torch.os.mkdir"),
    "from_file.* in its graph": changed(PROGRAM, "aten.relu.", "aten.from_file."),
    "'x=print.*' in its graph": changed(PROGRAM, '"name": "input"', '"name": "x=print()"'),
    "exported on 'cuda': move the model to the CPU": changed(WEIGHTS, '"cpu"', '"cuda"'),
    "its file is damaged: BadZipFile": ARCHIVE[:-30],
    "its file is damaged: JSONDecodeError": zipped(ENTRIES | {PROGRAM: ENTRIES[PROGRAM][:99]}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_archive_that_could_run_code_is_refused_unloaded(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WarptapeError, match=f"^model 'score': .*{message}"):
        scores_of(REFUSED[message])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("message", WITH_CODE)
def test_pytorch_alone_would_have_run_it(torch, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.suppress(Exception):
        torch.export.load(io.BytesIO(WITH_CODE[message]))
    assert (tmp_path / "ran").exists()


def test_nothing_unpacks_to_more_than_the_file():
    samples = zipped({"data.pkl": PICKLED}, ZIP_DEFLATED)
    for file in (zipped(ENTRIES, ZIP_DEFLATED), zipped(ENTRIES | {"data/sample_inputs/model.pt": samples})):
        with pytest.raises(WarptapeError, match="its entries are compressed"):
            plain_copy(file)
    with ZipFile(overlapping := io.BytesIO(), "w") as archive:
        archive.writestr("archive/archive_format", bytes(1000))
        archive.filelist *= 3
    with pytest.raises(WarptapeError, match="its entries are larger than it is"):
        plain_copy(overlapping.getvalue())


def test_the_copy_has_the_weights_and_neither_guards_nor_sample_inputs():
    copy = entries_of(plain_copy(changed(PROGRAM, '"guards_code": [', f'"guards_code": ["{MARK}"')))
    assert json.loads(copy[PROGRAM])["guards_code"] == [] and not copy["data/sample_inputs/model.pt"]
    assert copy["data/weights/weight_0"] == ENTRIES["data/weights/weight_0"]


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(WarptapeError, match="PyTorch is not installed: add the extra `torch`"):
        scores_of(zipped(ENTRIES | {"extra/note": b"not yet loaded"}))


def test_a_stored_export_scores_as_pytorch_did(torch):
    rows, expected = trainers_scores("torch_cnn")
    assert_allclose(scores_of(ARCHIVE, rows)[EXPORT_WINDOW - 1 :], expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_transformer_after_a_gru_scores_as_pytorch_does_in_any_batches(torch, is_dynamic):
    def forward(x, gru, encoder):
        with torch.no_grad():
            x = x * torch.tensor([1.0, 2.0, 0.5])
        hidden = encoder(gru(x)[0])
        return {"pair": (torch.einsum("bti->b", hidden[..., :1]) / 5, hidden[:, -1, :2].softmax(-1))}

    layers = (
        torch.nn.GRU(3, 8, batch_first=True),
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    )
    model, file = exported(torch, forward, *layers, is_dynamic=is_dynamic)
    windows = torch.tensor(ROWS, dtype=torch.float32).unfold(0, 5, 1).transpose(1, 2)
    expected = torch.column_stack(model(windows)["pair"]).detach()
    scores = scores_of(file)
    assert np.isnan(scores[:4]).all()
    assert_allclose(scores[4:], expected, atol=1e-5, rtol=0)
    assert_array_equal(scores_of(file, size=3), scores)
    assert_allclose(scores_of(file, batch=8), scores, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_what_cannot_be_served_gets_one_message(torch, capfd):
    def layer_alone(x, layer):
        return layer(x)

    files = {
        "mixes the rows of a batch": exported(torch, lambda x: x - x.mean(0))[1],
        "in evaluation mode": exported(torch, layer_alone, torch.nn.Dropout(), is_training=True)[1],
        "does not take rows of 3 inputs": exported(torch, torch.sin, shape=(2, 4))[1],
        "must take one tensor, but it has 2": exported(torch, torch.sin, is_dynamic=False, inputs=2)[1],
        "cannot load it": zipped({name: data for name, data in ENTRIES.items() if "weight_0" not in name}),
    }
    capfd.readouterr()
    for message, file in files.items():
        with pytest.raises(WarptapeError, match=f"^model 'score': .*{message}"):
            scores_of(file)
    with pytest.raises(WarptapeError, match="leave out its providers"):
        scores_of(ARCHIVE, providers=("CPUExecutionProvider",))
    assert capfd.readouterr() == ("", "")
