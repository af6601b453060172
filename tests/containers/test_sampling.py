"""What counts as NaN weights, in every container, and what it costs to tell."""

import math
import shutil

import pytest

from ckptctl.containers import dcp_metadata, pickles, tensor_names
from ckptctl.formats import registry
from ckptctl.model import Checkpoint, Save
from ckptctl.scan import checks, sampling
from ckptctl.session import Session
from ckptctl.storage import LocalStorage
from tests.containers import saves
from tests.containers.saves import Values, filled, layers, nan, nan_rows
from tests.support import FIXTURES, need, shared

every_kind = pytest.mark.parametrize("kind", saves.KINDS)


class Counting(LocalStorage):
    def __init__(self):
        super().__init__()
        self.reads = []

    def read(self, path, start=0, end=None):
        self.reads.append(len(raw := super().read(path, start, end)))
        return raw


def run_at(path):
    with Session({}) as session:
        return checks.everything(session.one(path), session.options, {}).run


def newest(path, storage=None, **options):
    run = run_at(path)
    return sampling.sample(storage or Counting(), run.format, run.checkpoints[-1], **options)


def of_files(*paths, storage=None, **options):
    files = tuple(LocalStorage().stat(str(path)) for path in paths)
    checkpoint = Checkpoint(1, (Save(files[0].path, 0, None, 1, files),))
    return sampling.sample(storage or Counting(), "files", checkpoint, **options)


MODEL = layers(2)
SLOT = "optimizer.state.0.exp_avg"
PAST_A_TABLE, PADDED = filled(6000).raw + nan(3000).raw, filled(8900).raw + nan(100).raw
CASES = {
    "all of it": ("nan", {name: nan(*one.shape) for name, one in MODEL.items()}),
    "an adapter": ("nan", MODEL | {"layers.1.attention.lora_A.weight": nan(2, 32)}),
    "a head": ("nan", MODEL | {"fc.weight": nan(2, 32)}),
    "the biases": ("nan", MODEL | {f"layers.{n}.mlp.bias": nan(64) for n in range(2)}),
    "a tiny model": ("nan", {"fc.weight": nan(1, 1), "fc.bias": nan(1)}),
    "only vectors": ("nan", {"a": nan(3), "b": nan(3), "c": filled(3)}),
    "nameless matrices": ("nan", {"a": nan(8, 8), "b": nan(8, 8), "c": filled(80, 80)}),
    "a flat parameter": ("nan", {"_flat_param": nan(900), "0._flat_param": filled(900)}),
    "a flat one past its table": ("nan", {"_flat_param": Values((9000,), PAST_A_TABLE)}),
    "a flat one's padding": ("finite", {"_flat_param": Values((9000,), PADDED)}),
    "one with its slot": ("nan", MODEL | {"soft": nan(4, 32), SLOT: nan(4, 32)}),
    "all but the first rows": ("nan", {"fc.weight": nan_rows(400, 64, range(100, 400))}),
    "touched rows": ("nan", {"embed.weight": nan_rows(400, 64, range(280, 400))}),
    "a padding row": ("finite", {"embed.weight": nan_rows(4, 256, [0])}),
    "a few rows": ("finite", {"embed.weight": nan_rows(400, 64, range(4))}),
    "a third of a matrix": ("finite", {"fc.weight": nan_rows(90, 64, range(30))}),
    "one vector": ("finite", MODEL | {"loss_function.weight": nan(10)}),
    "infinity": ("finite", {"fc.weight": filled(32, 32, value=-math.inf)}),
    "a metric": ("finite", {"a": filled(3), "score": nan(), "val_loss": nan(9), "b": nan(1)}),
    "the optimizer": ("finite", MODEL | {SLOT: nan(32, 32), "optimizer.m.fc.weight": nan(9, 9)}),
    "gradients": ("finite", MODEL | {"grads.fc.weight": nan(32, 32)}),
    "buffers": ("finite", MODEL | {f"kept{n}": nan(64, 64) for n in range(9)}),
    "a buffer and a slot": ("finite", {"w": filled(9, 9), "kept": nan(4, 4), SLOT: filled(4, 4)}),
    "a named buffer": ("finite", {"a": filled(4), "queue": nan(64, 64)}),
    "one of two": ("finite", {"a": filled(8, 8), "b": nan(64, 64)}),
    "no weights": ("unknown", {"loss": nan(), SLOT: filled(8, 8)}),
}


@every_kind
@pytest.mark.parametrize("case", CASES)
def test_verdict(case, kind, tmp_path):
    state, tensors = CASES[case]
    files = [tmp_path / name for name in kind(tensors) if name != "checkpoint"]
    saves.write(tmp_path, kind(tensors))
    assert of_files(*files).state == of_files(*files, thorough=True).state == state


@pytest.mark.parametrize(
    ("weight", "name"),
    [
        (True, "model.opt.decoder.layers.0.fc1.weight"),
        (True, "momentum_encoder.rnn.weight_ih_l0"),
        (True, "bert/embeddings/word_embeddings"),
        (True, "model/optimizer/_trainable_variables/3"),
        (True, "layers/dense_1/vars/0"),
        (True, "optimizer_state_dict.fp32_flat_groups.0"),
        (True, "base_model.model.layers.0.q_proj.vera_lambda_b"),
        (False, "dense/kernel/.OPTIMIZER_SLOT/optimizer/m"),
        (False, "dense/kernel/Adam_1"),
        (False, "dense/kernel/v"),
        (False, "optimizer/_variables/3"),
        (False, "optimizer.state.exp_avg.decoder.fc.weight"),
        (False, "optimizer.state._flat_param.exp_avg"),
        (False, "bn.running_var"),
        (None, "attention_weight"),
        (None, "embeddings"),
        (None, "_non_trainable_variables/0"),
    ],
)
def test_names(weight, name):
    assert tensor_names.weight(name) is weight


def test_nan_outside_a_view_is_not_seen():
    for name in ("views.pt", "old.pt"):
        assert of_files(FIXTURES / "tensor-files" / name).state == "finite"


def test_a_pickled_module_says_which_are_its_parameters(tmp_path):
    for key, state in (("_parameters", "nan"), ("_buffers", "finite")):
        own = {key: {"odd": saves.tensor(0, (4, 4))}, "weight": saves.tensor(1, (4, 4))}
        raw = saves.torch_zip(saves.call("my.Net", state=own), [nan(4, 4).raw, filled(4, 4).raw])
        assert of_files(saves.write(tmp_path, {"a.pt": raw}) / "a.pt").state == state


LARGE = layers(300, width=8) | {f"tower.{n}.weight": filled(40, 40 + n) for n in range(30)}


@every_kind
def test_a_large_healthy_save_costs_little(kind, tmp_path, monkeypatch):
    run = run_at(saves.write(tmp_path, kind(LARGE | {"mask": filled(64, 64, value=-math.inf)})))
    monkeypatch.delattr(pickles, "walk")
    monkeypatch.delattr(dcp_metadata, "parse")
    storage = Counting()
    assert sampling.sample(storage, run.format, run.checkpoints[0]).state == "finite"
    assert len(storage.reads) <= sampling.MOST_READS
    assert sum(storage.reads) < 160_000


def test_a_buffer_of_nan_costs_no_more_reads(tmp_path):
    storage = Counting()
    saves.write(tmp_path, saves.safetensors(layers(20) | {"kept": nan(200, 200)}))
    assert newest(tmp_path, storage).state == "finite"
    assert len(storage.reads) <= sampling.MOST_READS


def test_views_into_large_storages_keep_to_the_reads(tmp_path):
    views = {f"{n}.weight": saves.tensor(n, (40, 40), 9000, (1, 50)) for n in range(30)}
    raw, storage = saves.torch_zip(views, [filled(12000).raw] * 30), Counting()
    assert (
        of_files(saves.write(tmp_path, {"a.pt": raw}) / "a.pt", storage=storage).state == "finite"
    )
    assert len(storage.reads) <= sampling.MOST_READS


@pytest.mark.parametrize("kind", [saves.torch, saves.safetensors])
def test_a_slot_leads_to_the_layer_that_was_trained(kind, tmp_path):
    trained = {"layers.9.mlp.weight": nan(64, 32), SLOT: nan(64, 32)}
    assert newest(saves.write(tmp_path, kind(layers(40) | trained))).state == "nan"


@every_kind
@pytest.mark.parametrize(
    ("state", "extra"),
    [
        ("nan", {f"layers.{n}.attention.lora_B.weight": nan(8, 3) for n in range(300)}),
        ("nan", {"unembed.weight": nan(10, 8)}),
        ("finite", {"queue": nan(200, 200), SLOT: nan(40, 40)}),
    ],
    ids=["adapter", "head", "buffer"],
)
def test_a_large_model_that_is_mostly_frozen(kind, state, extra, tmp_path):
    assert newest(saves.write(tmp_path, kind(LARGE | extra))).state == state


TOWERS = {f"tower.{n}.weight": filled(4, 4 + n) for n in range(70)}


def test_an_adapter_is_found_among_storages_of_many_sizes(tmp_path):
    tensors = {"tower.0.lora_A.weight": nan(3, 49)} | TOWERS | layers(20, width=40)
    assert newest(saves.write(tmp_path, saves.torch(tensors))).state == "nan"


@pytest.mark.parametrize("kind", [saves.torch, saves.dcp])
def test_a_slot_leads_to_the_vectors_that_were_trained(kind, tmp_path):
    frozen = {f"tower.{n}.bias": filled(100 + 9 * n) for n in range(120)}
    tensors = {f"{name}.weight": nan(704) for name in "ab"} | frozen | TOWERS | {SLOT: nan(704)}
    assert newest(saves.write(tmp_path, kind(tensors))).state == "nan"


def test_one_vector_on_every_rank_is_still_one(tmp_path):
    for rank in range(2):
        saves.write(tmp_path, saves.bundle(CASES["one vector"][1], f"rank-{rank}/"))
    assert len(run_at(tmp_path).checkpoints[0].saves) == 2
    assert newest(tmp_path).state == newest(tmp_path, thorough=True).state == "finite"


def test_only_a_thorough_sample_finds_any_one_layer(tmp_path):
    tensors = layers(40, width=64) | {"layers.13.mlp.weight": nan(128, 64)}
    saves.write(tmp_path, saves.safetensors(tensors))
    assert newest(tmp_path).state == "finite"
    assert newest(tmp_path, thorough=True) == ("nan", "", "layers.13.mlp.weight")


def test_metadata_too_long_to_walk_is_judged_by_names(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptctl.containers.dcp_arrays.LONG", 0)
    monkeypatch.delattr(pickles, "walk")
    for name, state in (("queue", "finite"), ("fc.weight", "nan")):
        run = saves.write(tmp_path / name, saves.dcp(layers(30) | {name: nan(64, 64)}))
        assert newest(run).state == state


def test_negative_integers_are_not_nan_where_types_are_not_looked_up(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptctl.containers.dcp_arrays.LONG", 0)
    files = saves.dcp({"w": filled(64, 64), "fc.bias": Values((900,), b"\xff" * 3600)})
    shard = "step-1/__1_0.distcp"
    files[shard] = files[shard].replace(b"FloatStorage", b"ShortStorage")
    paths = [saves.write(tmp_path, files) / name for name in files]
    assert of_files(*paths, thorough=True).state == "finite"


POSITION = {"position": Values((1,), bytes(8))}


@pytest.mark.parametrize(("state", "model"), [("nan", CASES["all of it"][1]), ("finite", MODEL)])
@pytest.mark.parametrize("holder", ["shared", "ranks"])
def test_the_model_is_found_among_many_ranks(state, model, holder, tmp_path):
    for rank in range(32):
        name = f"rank-{rank:02}/"
        own = saves.bundle(model, name) if holder == "ranks" else saves.bundle(POSITION, name, 9)
        saves.write(tmp_path, own)
    if holder == "shared":
        saves.write(tmp_path, saves.bundle(model))
    assert len(run_at(tmp_path).checkpoints[0].saves) >= 32
    storage = Counting()
    assert newest(tmp_path, storage).state == state
    assert len(storage.reads) <= sampling.MOST_READS


def test_finite_is_not_said_while_a_part_cannot_be_read(tmp_path):
    saves.write(tmp_path, saves.bundle(MODEL, "rank-0/") | saves.bundle(MODEL, "rank-1/"))
    run = run_at(tmp_path)
    (tmp_path / "rank-1/ckpt-1.index").write_bytes(b"\xff" * 99)
    state, reason, _ = sampling.sample(Counting(), run.format, run.checkpoints[0])
    assert state == "unknown" and reason.startswith("ckpt-1.index is truncated")


@pytest.mark.parametrize(
    "name",
    [
        "accelerate-runs/auto",
        "accelerate-runs/deepspeed",
        "deepspeed-runs/pipeline",
        "deepspeed-runs/trainer-zero3",
        "deepspeed-runs/zero2",
        "deepspeed-runs/zero3",
        "files-runs/keras-legacy",
        "files-runs/keras-sharded",
        "files-runs/keras-zip",
        "files-runs/saved-models",
        "files-runs/torch-old",
        "files-runs/torch-pairs",
        "lightning-runs/top-k",
        "megatron-runs/legacy",
        "megatron-runs/torch-dist",
        "megatron-runs/verl-megatron",
        "tf-runs/electra-4rank",
        "torch-runs/dcp-per-rank",
        "torch-runs/hf-sharded",
        "torch-runs/verl-ppo",
    ],
)
def test_each_trainers_save_is_finite_until_its_weights_are_spoiled(name, tmp_path):
    run = run_at(shutil.copytree(FIXTURES / name, tmp_path / "run"))
    checkpoint, format = run.checkpoints[-1], registry.get(run.format)
    storage = Counting()
    assert sampling.sample(storage, run.format, checkpoint).state == "finite"
    assert len(storage.reads) <= sampling.MOST_READS
    for save in checkpoint.saves:
        found = format.arrays(storage, save) or ()
        weights = [array.raw(0, array.size) for array in found if array.weight is not False]
        for path in (tmp_path / file.path for file in format.model_files(save)):
            raw = path.read_bytes()
            for old in filter(any, weights):
                raw = raw.replace(old, b"\xff" * len(old))
            path.write_bytes(raw)
    assert sampling.sample(storage, run.format, checkpoint).state == "nan"


def test_real_runs_that_diverged():
    for name, first in (("tf-nan", 60), ("hf-nan", 40)):
        run = run_at(FIXTURES / "nan-runs" / name)
        states = {c.step: sampling.sample(Counting(), run.format, c).state for c in run.checkpoints}
        assert states == {step: "nan" if step >= first else "finite" for step in range(10, 90, 10)}


def test_a_block_shorter_than_its_metadata_says_cannot_be_sampled(tmp_path):
    files = saves.dcp({"w": Values((99, 99), bytes(15))})
    state, reason, _ = of_files(*(saves.write(tmp_path, files) / name for name in files))
    assert state == "unknown" and "not as its metadata says" in reason


def test_orbax_says_why_not():
    run = run_at(FIXTURES / "orbax-runs/together")
    assert registry.get("orbax").arrays(Counting(), run.checkpoints[0].saves[0]) is None
    assert "compressed" in sampling.sample(Counting(), "orbax", run.checkpoints[0]).reason


def test_healthy_files_with_infinity_or_a_stray_nan():
    files = [*shared("samples/runs/healthy-nonfinite").iterdir()]
    for file in [*files, *shared("samples/runs/torch-dtypes").iterdir()]:
        assert of_files(file).state != "nan", file


def test_a_large_hdf5_file_is_not_walked_unless_it_shows_nan(tmp_path):
    need("h5py")
    import h5py

    for state, value in (("finite", 0.5), ("nan", math.nan)):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            for n in range(60):
                values = [value if n == 59 else 0.5] * 4096
                file.create_dataset(f"layers/dense_{n}/vars/0", (64, 64), "f4", values)
        storage = Counting()
        assert of_files(tmp_path / "a.h5", storage=storage).state == state
        assert state == "nan" or len(storage.reads) <= sampling.MOST_READS


@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8"])
def test_a_small_layer_beside_a_large_embedding_in_hdf5(dtype, tmp_path):
    need("h5py")
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("layers/embedding/vars/0", (9000, 16), dtype, [0.5] * 144_000)
        file.create_dataset("layers/dense/vars/0", (16, 1), dtype, [math.nan] * 16)
    assert of_files(tmp_path / "a.h5").state == "nan"
