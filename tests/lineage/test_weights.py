"""What equal weights prove, and what they do not."""

import json
import math
import shutil
import struct

import pytest

from ckptctl import lineage
from ckptctl.lineage.weights import samples
from tests.lineage.runs import kept
from tests.lineage.toys import NAMES, export, found, new, noise, pretrain, proven, run, train, write
from tests.support import FIXTURES, need

FAMILY = FIXTURES / "lineage-runs"


def test_the_real_family_is_found_at_the_right_steps():
    truth = json.loads((FAMILY / "truth.json").read_text())
    expected = {
        (child, parent.partition("/")[0], (int(parent.rpartition("-")[2]),))
        for child, own in truth.items()
        for parent in filter(None, (own["parent"], own.get("also")))
        if child not in ("lora", "branch")  # their files record it
    }
    edges = found(FAMILY)
    assert {edge[:3] for edge in edges} == expected
    assert {edge[0] for edge in edges if edge[3] != "weights"} == {"tune-a", "tune-b"}


@pytest.mark.parametrize("dtype", ["F32", "BF16", "F16", "F64"])
def test_an_export_is_found_under_other_names_and_shards(tmp_path, dtype):
    model = [*pretrain(tmp_path)[300].items()]
    renamed = {f"other.{9 - n}.kernel": values for n, (_, values) in enumerate(model)}
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(renamed)}
    for shard in {*shards.values()}:
        write(
            tmp_path / "out" / shard,
            {n: v for n, v in renamed.items() if shards[n] == shard},
            dtype,
        )
    (tmp_path / "out/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "out/config.json").write_text("{}")
    assert found(tmp_path) == {("out", "pretrain", (300,), "weights")}


def test_casts_round_as_torch_does():
    need("torch")
    import torch

    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -(1 + 3 * 2**-11), 1e-7, -1e-41, 0.0]
    values = torch.tensor([*ties, *noise(0, 0.02)])
    for name in ("bfloat16", "float16"):
        theirs = values.to(getattr(torch, name)).float().numpy().tobytes()
        assert samples.rounded(values.numpy().tobytes(), name) == theirs


def test_an_export_of_a_runs_only_save_is_its_child_but_a_base_is_not(tmp_path):
    saves = pretrain(tmp_path, without={100, 200, 300, 400})
    export(tmp_path / "out", saves[500])
    base = new(1)
    export(tmp_path / "base", base)
    run(tmp_path / "tune", {0: base, **train(base, 2, 0.005, "chat")})
    assert found(tmp_path) == {
        ("out", "pretrain", (500,), "weights"),
        ("tune", "base", (), "similar?"),
    }


def test_between_two_models_only_a_cast_has_a_direction(tmp_path):
    export(tmp_path / "a", new())
    export(tmp_path / "b", new())
    export(tmp_path / "fine", new(1))
    export(tmp_path / "coarse", new(1), "BF16")
    assert found(tmp_path) == {("coarse", "fine", (), "weights")}


@pytest.mark.parametrize("frozen", ["embed.weight", "blocks.2.weight"])
@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_one_frozen_matrix_is_enough(tmp_path, frozen, dtype):
    saves = train(pretrain(tmp_path)[300], 1, 0.3, "chat", frozen=[frozen])
    run(tmp_path / "tune", saves, dtype=dtype)
    assert found(tmp_path) == {("tune", "pretrain", (300,), "weights")}


def test_weights_that_several_saves_hold_prove_the_run_and_keep_them_all(tmp_path):
    saves = train(new(), 2, 0.05, "web")
    later = train(saves[200], 2, 0.05, "web", "later", frozen=["embed.weight"])
    saves |= {300: later[100], 400: later[200], 500: train(later[200], 1, 0.05, "web")[100]}
    run(tmp_path / "pretrain", saves)
    run(tmp_path / "tune", train(saves[300], 1, 0.3, "chat", frozen=["embed.weight"]))
    (edge,) = lineage.scan(tmp_path).edges
    assert (edge.evidence, edge.step, edge.steps) == ("weights", None, (200, 300, 400))
    assert "the run and not the step" in edge.note
    assert [*kept(tmp_path / "pretrain")] == [200, 300, 400, 500]


def test_the_nearest_ancestor_is_named_and_so_is_a_second_tower(tmp_path):
    first = train(pretrain(tmp_path)[300], 2, 0.05, "chat", frozen=NAMES[:2])
    run(tmp_path / "first", first)
    tower = run(tmp_path / "tower", train(new(1, ["vision.weight"]), 2, 0.05, "images"))[200]
    second = train(first[200] | tower, 1, 0.05, "both", frozen=[*NAMES[:3], *tower])
    run(tmp_path / "second", second)
    assert proven(tmp_path) == {
        ("first", "pretrain", (300,)),
        ("second", "first", (200,)),
        ("second", "tower", (200,)),
    }


def test_siblings_that_froze_the_same_layers_prove_nothing_of_each_other(tmp_path):
    base = new()
    thawed = train(base, 1, 0.05, "c", frozen=NAMES[:4])
    run(tmp_path / "thawed", thawed | {200: train(thawed[100], 1, 0.05, "c")[100]})
    run(tmp_path / "a", train(base, 3, 0.05, "a", frozen=NAMES[:4], every=70))
    run(tmp_path / "b", train(base, 1, 0.05, "b", frozen=NAMES[:4], every=30))
    assert proven(tmp_path) == set()
    export(tmp_path / "base", base)
    assert proven(tmp_path) == set()


def test_another_jobs_save_in_the_directory_shows_no_training(tmp_path):
    export(tmp_path / "base", new())
    run(tmp_path / "reused", {10: new(1), **train(new(), 2, 0.05, "chat", frozen=NAMES[:2])})
    assert proven(tmp_path) == set()


def test_a_frozen_model_is_not_taken_for_an_export_of_the_run_that_loaded_it(tmp_path):
    base, shapes = new() | {"norm.weight": noise("norm", count=32)}, {"norm.weight": [32]}
    export(tmp_path / "base", base, shapes=shapes)
    run(tmp_path / "probe", {100: base | {"head.weight": noise("head")}}, shapes=shapes)
    run(tmp_path / "norms", {100: base | {"norm.weight": noise(1, count=32)}}, shapes=shapes)
    run(tmp_path / "unsampled", {100: base, 200: base}, shapes=shapes)
    assert proven(tmp_path) == set()


def test_rows_that_only_decay_prove_nothing(tmp_path):
    """Two runs of one seed shrink the rows that no example uses in the same way."""
    start = new()
    for name, steps in (("a", (100, 200, 300)), ("b", (200,))):
        saves = train(start, 3, 0.05, name)
        for step, model in saves.items():
            model["embed.weight"] = [v * 0.9999**step for v in start["embed.weight"]]
        run(tmp_path / name, {step: saves[step] for step in steps})
    export(tmp_path / "c", saves[300])
    assert proven(tmp_path) == set()


def test_a_part_that_one_seed_trains_alike_proves_nothing(tmp_path):
    saves = pretrain(tmp_path)
    other = train(new(), 2, 0.05, "other")[200] | {"embed.weight": saves[200]["embed.weight"]}
    run(tmp_path / "twin", {200: other})
    assert proven(tmp_path) == set()


@pytest.mark.parametrize(
    "table",
    [
        [0.0] * 128,
        [0.5] * 128,
        [math.nan] * 128,
        [-math.inf, 0.0] * 64,
        [*map(math.sin, range(128))],
    ],
    ids=["zeros", "constant", "nan", "mask", "sinusoid"],
)
def test_fixed_tables_relate_no_strangers(tmp_path, table):
    fixed = {"table": table, "mask": [float(n % 16 > n // 16) for n in range(128)]}
    for seed in (0, 1):
        saves = train(new(seed), 3, 0.05, seed, every=100 + seed)
        run(tmp_path / f"run-{seed}", {step: model | fixed for step, model in saves.items()})
    export(tmp_path / "dead", dict.fromkeys(NAMES, [math.nan] * 128) | fixed)
    export(tmp_path / "dead-too", dict.fromkeys(NAMES, [math.nan] * 128) | fixed, "F16")
    result = lineage.scan(tmp_path)
    assert (result.edges, result.unknown, len(result.skipped)) == ((), (), 2)


def test_a_rerun_or_a_whole_copy_has_no_direction(tmp_path):
    saves = pretrain(tmp_path)
    run(tmp_path / "rerun", saves)
    run(tmp_path / "sparser", {0: saves[200], 1: saves[400]})
    assert found(tmp_path) == set()
    export(tmp_path / "out", saves[300])
    assert found(tmp_path) == {("out", name, (300,), "weights?") for name in ("pretrain", "rerun")}


def test_a_copied_save_is_a_guess_unless_it_is_step_0(tmp_path):
    saves = pretrain(tmp_path)
    run(tmp_path / "kept", {300: saves[300]})
    run(tmp_path / "tune", {0: saves[200], **train(saves[200], 1, 0.005, "chat")})
    assert found(tmp_path) == {
        ("kept", "pretrain", (300,), "weights?"),
        ("tune", "pretrain", (200,), "weights"),
    }


def test_the_final_model_of_a_run_is_a_parent(tmp_path):
    top = shutil.copytree(FAMILY / "tune-b", tmp_path / "tune")
    final = FAMILY / "tune-b/checkpoint-60/model.safetensors"
    raw = bytearray(final.read_bytes())
    start = 8 + int.from_bytes(raw[:8], "little")
    values = struct.unpack(f"<{(len(raw) - start) // 4}f", raw[start:])
    moved = map(float.__add__, values, noise(0, 1e-4, len(values)))
    for directory in (top, tmp_path / "out"):
        directory.mkdir(exist_ok=True)
        shutil.copy(final.with_name("config.json"), directory)
    content = raw[:start] + struct.pack(f"<{len(values)}f", *moved)
    (top / "model.safetensors").write_bytes(content)
    (tmp_path / "out/model.safetensors").write_bytes(content)
    (edge,) = lineage.scan(tmp_path).edges
    assert (edge.parent, edge.evidence, edge.final_model) == (str(top), "weights", True)


def adapter(directory, seed):
    """Returns what it adds to each block."""
    tensors, changes = {}, {}
    for name in NAMES[1:]:
        a, b = noise((0, name), count=4 * 16), noise((seed, name), 0.01, 8 * 4)
        b = [*map(float.__add__, b, noise(name, 0.1, 8 * 4))]  # a sibling's is much the same
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        cells = (divmod(n, 16) for n in range(128))
        changes[name] = [sum(b[r * 4 + k] * a[k * 16 + c] for k in range(4)) for r, c in cells]
    shapes = {name: (4, 16) if "lora_A" in name else (8, 4) for name in tensors}
    write(directory / "adapter_model.safetensors", tensors, shapes=shapes)
    (directory / "adapter_config.json").write_text("{}")
    return changes


def test_a_merged_adapter_proves_its_base_even_with_no_run(tmp_path):
    base = new()
    export(tmp_path / "base", base)
    changes = adapter(tmp_path / "lora", 1)
    adapter(tmp_path / "sibling", 2)
    merged = {n: [v + 0.3 * c for v, c in zip(base[n], changes[n], strict=True)] for n in changes}
    export(tmp_path / "merged", base | merged)
    assert found(tmp_path) == {("merged", name, (), "weights") for name in ("base", "lora")}
    shutil.rmtree(tmp_path / "merged")
    export(tmp_path / "rounded", base | merged, "BF16")
    rounded = {edge[1:] for edge in found(tmp_path) if edge[0] == "rounded"}
    assert ("lora", (), "weights") not in rounded and rounded


def test_a_sibling_that_trained_only_its_biases_is_not_the_base(tmp_path):
    base, changes = new(), adapter(tmp_path / "lora", 1)
    bias, shapes = "blocks.0.bias", {"blocks.0.bias": (128,)}
    export(tmp_path / "sibling", base | {bias: noise("tuned")}, shapes=shapes)
    merged = {n: [v + 0.3 * c for v, c in zip(base[n], changes[n], strict=True)] for n in changes}
    export(tmp_path / "merged", base | merged | {bias: noise("base")}, shapes=shapes)
    assert found(tmp_path) == set()
    export(tmp_path / "base", base | {bias: noise("base")}, shapes=shapes)
    assert found(tmp_path) == {("merged", name, (), "weights") for name in ("base", "lora")}


def test_a_sibling_with_the_adapted_layers_frozen_is_not_the_base(tmp_path):
    base, changes = new(), adapter(tmp_path / "lora", 1)
    export(tmp_path / "sibling", train(base, 1, 0.01, "chat", frozen=NAMES[1:])[100])
    merged = {n: [v + 0.3 * c for v, c in zip(base[n], changes[n], strict=True)] for n in changes}
    export(tmp_path / "merged", base | merged)
    assert found(tmp_path) == set()
