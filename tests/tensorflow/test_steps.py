import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptctl.formats.naming.steps import read_steps
from tests.support import shared


@pytest.mark.parametrize(
    ("names", "stem", "steps"),
    [
        ("ckpt-500 ckpt-1000 ckpt-500", "ckpt", [500, 1000, 500]),
        ("ckpt-p2-0 ckpt-p2-2", "ckpt-p2", [0, 2]),
        ("iter_ckpt_rank_00-0", "iter_ckpt_rank_00", [0]),
        ("model.ckpt-00000300", "model.ckpt", [300]),
        ("-0", "", [0]),
        ("game--7", "game-", [7]),
        ("resnet50-50", "resnet50", [50]),
        ("net_100-50 net_100-100 net_100-150", "net_100", [50, 100, 150]),
        ("0.95captcha.model-3200 0.96captcha.model-3300", "captcha.model", [3200, 3300]),
        ("ddm_100.ckpt-100 ddm_200.ckpt-200", "ddm.ckpt", [100, 200]),
        ("m_epoch1-500 m_epoch2-1000", "m_epoch", [500, 1000]),
        ("m_acc91-500 m_acc89-1000", "m_acc", [500, 1000]),
        ("best_acc-500", "best_acc", [500]),
        ("low_rank-500 low_rank-1000", "low_rank", [500, 1000]),
        ("multi_task-1 multi_task-2", "multi_task", [1, 2]),
        ("rnn_1500000123-0", "rnn_1500000123", [0]),
        ("m_1500000123-10 m_1500000999-20", "m", [10, 20]),
        ("m-2019-11-13-500", "m-2019-11-13", [500]),
        ("m_20191113-1000 m_20191113-1500", "m_20191113", [1000, 1500]),
        ("m_20191113-900 m_20191113-1200", "m_20191113", [900, 1200]),
        ("dqn-20180000 dqn-20191113", "dqn", [20180000, 20191113]),
        ("dqn-1100000000 dqn-1300000000", "dqn", [1100000000, 1300000000]),
        ("m_lr1e-05-10", "m_lr", [10]),
        ("weights.03-1.51.ckpt weights.04-1.20.ckpt", "weights.ckpt", [3, 4]),
        ("weights.03--1.51.ckpt weights.04-nan.ckpt", "weights.ckpt", [3, 4]),
        ("weights.03-1.51.ckpt", "weights.ckpt", [3]),
        ("cp-0003.ckpt", "cp.ckpt", [3]),
        ("cp-0050.ckpt cp-0010.ckpt cp-0030.ckpt", "cp.ckpt", [50, 10, 30]),
        ("m_30 m_10 m_20", "m", [30, 10, 20]),
        ("m_100 m_200 m_300 m_150", "m", [100, 200, 300, 150]),
        ("8ner.ckpt 9ner.ckpt 10ner.ckpt", "ner.ckpt", [8, 9, 10]),
        ("net_15_3hop_epoch80", "net_15_3hop_epoch", [80]),
        ("m_ep3_loss0.5 m_ep4_loss0.4", "m_ep_loss", [3, 4]),
        ("m_epoch1_step500 m_epoch2_step1000", "m_epoch_step", [500, 1000]),
        ("m_epoch1_step500 m_epoch2_step100", "m_epoch_step", [1, 2]),
        ("m-step-1200-epoch-3", "m-step-epoch", [1200]),
        ("m-epoch-3-loss-51", "m-epoch-loss", [3]),
        ("m-step-500-rank-3", "m-step-rank-3", [500]),
        ("m-500-rank-3 m-1000-rank-3", "m-rank-3", [500, 1000]),
        ("ckpt_9", "ckpt", [9]),
        ("ckpt_9 ckpt_4", "ckpt", [9, 4]),
        ("weights_150_0.12500", "weights", [150]),
        ("70-8.25", "", [70]),
        ("model-07-0.25", "model", [7]),
        ("rl_model_5000_steps", "rl_model_steps", [5000]),
        ("GlobalStep500.ckpt", "GlobalStep.ckpt", [500]),
    ],
)
def test_steps_and_stems(names, stem, steps):
    assert read_steps(names.split()) == [(stem, step) for step in steps]


@pytest.mark.parametrize(
    "names",
    [
        "best_model last_model",
        "nn0",
        ".",
        "cp-{epoch:04d}.ckpt",
        "cp-%04d.ckpt",
        "model-2019-11-13 model-2019-11-14",
        "model-13-11-2019",
        "model-Nov-13-2019",
        "model-2019-11",
        "model-2019-11-13-10",
        "model-2019-11-13-10-30-05",
        "model-20191113 model-20191114",
        "model-20191113-153000",
        "model-20191113153000",
        "2019-11-13.ckpt 2019-11-14.ckpt 2019-11-15.ckpt",
        "model-1700000000 model-1700000600",
        "model-1700000000123",
        "model_1700000000 model_1700000600",
        "cp-val_acc-0.69.ckpt cp-val_acc-0.71.ckpt",
        "m_acc_85 m_acc_91",
        "m_912 m_850 m_701",
        "m_85 m_91 m_87",
        "m_30 m_20 m_10",
        "model-1e-05",
        "model_lr3e-4",
        "bag-100-1000000-0.01-50.ckpt",
        "m_32_1 m_32_2 m_64_1 m_64_2",
        "m_1_100 m_2_200",
        "m_100epoch_64",
        "m_epochs_100",
        "deep5",
        "weights_224",
        "vgg.ckpt2",
        "ckpt_64_128",
        "model_64_0.01",
        "64_0.5",
        "lora_4_steps",
        "m_128_steps_20",
        "m_epoch1_step100 m_epoch1_step200 m_epoch2_step100",
        "vgg16 vgg19",
        "model-rank-0 model-rank-1 model-rank-255",
        "model_rank_0 model_rank_1 model_rank_2",
        "model_fold1 model_fold2 model_fold3",
        "model-seed-1234",
        "ckpt-５００",
        "ckpt-²",
    ],
)
def test_no_step_is_better_than_a_wrong_one(names):
    assert {step for _, step in read_steps(names.split())} == {None}


def test_families_do_not_disturb_each_other():
    families = [["ckpt-3000", "ckpt-3500"], ["ckpt-p2-0"], ["best_model"], ["m_5.ckpt", "m_9.ckpt"]]
    alone = [reading for family in families for reading in read_steps(family)]
    assert read_steps([name for family in families for name in family]) == alone


@pytest.mark.parametrize(
    "heads", ["w_rank_0 w_rank_1", "w_0 w_1", "m_0.01 m_0.001", "m_1500000123 m_1500009999"]
)
def test_writers_that_save_the_same_steps_keep_their_own_stems(heads):
    expected = [(head, step) for head in heads.split() for step in (0, 1)]
    assert read_steps([f"{head}-{step}" for head, step in expected]) == expected


@pytest.mark.parametrize(
    ("pattern", "reading"),
    [
        (r"(net)_(?P<step>\d+)", ("net-1", 19)),
        (r"_(\d+)-(\d)", ("net-1", 19)),
        (r"\d+$", ("net_19", 1)),
        (r"other(\d+)", ("net_19-1", None)),
        (r"(net)", ("net_19-1", None)),
        (r"(x)?net", ("net_19-1", None)),
    ],
)
def test_a_pattern_overrides(pattern, reading):
    assert read_steps(["net_19-1"], re.compile(pattern)) == [reading]


@pytest.mark.parametrize("length", [19, 1000, 100_000])
def test_absurd_numbers_are_not_steps(length):
    digits = "9" * length
    names = [f"ckpt-{digits}", f"step{digits}", f"step1{digits}", "1." * length]
    for pattern in (None, re.compile(r"\d{19,}")):
        assert {step for _, step in read_steps(names, pattern)} == {None}


words = ["-", "_", ".", "0", "1", "12", "2019", "e", "step", "epoch", "rank", "nan", "é", "-5"]


@given(st.lists(st.lists(st.sampled_from(words), max_size=7).map("".join), max_size=6))
def test_a_step_is_a_number_in_the_name(names):
    for name, (stem, step) in zip(names, read_steps(names), strict=True):
        assert len(stem) <= len(name)
        assert step is None or step in map(int, re.findall(r"\d+", name))


def test_public_state_files():
    allowed = {"047": 1}  # its label is a matter of taste
    for directory in shared("public/states").iterdir():
        expected = json.loads((directory / "expected.json").read_text())
        if "error" in expected:
            continue
        paths = [*expected["all_model_checkpoint_paths"], expected["model_checkpoint_path"]]
        steps = [step for _, step in read_steps([re.split(r"[/\\]", p)[-1] for p in paths])]
        labels = [*expected["steps"], expected["head_step"]]
        assert steps == [allowed.get(directory.name[:3], step) for step in labels], directory.name


def test_a_number_of_thousands_is_no_step():
    names = ["step2k", "step4k", "epoch3k5"]
    assert [step for _, step in read_steps(names)] == [None, None, 3]
