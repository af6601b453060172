"""The words that people put in the names of saves, and of things that only look like saves."""

from __future__ import annotations

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


CHECKPOINT = _set("ckpt checkpoint checkpoints chkpt chkp ckp cpt cp")
MODEL = CHECKPOINT | _set("model models net network weights params state states dict snapshot")
# A save under one of these names is overwritten in place, or was chosen by someone.
LAST = _set("last latest current recent newest")
SPECIAL = LAST | _set("best final")

# The parts of one save. A job is given the first that it has.
MAIN_PARTS = _set("generator gen g actor policy encoder enc backbone")
MODEL_PARTS = _set("decoder dec head")
HELPER_PARTS = _set("discriminator disc dis d critic value target")  # only training uses them
AVERAGE_PARTS = _set("ema")  # often saved less often than the rest
OPTIMIZER = _set("optimizer optimizers optimiser optim opt")
RESUME_PARTS = OPTIMIZER | _set("scheduler sched scaler rng")
WEIGHT_PARTS = MAIN_PARTS | MODEL_PARTS | HELPER_PARTS | AVERAGE_PARTS
PARTS = WEIGHT_PARTS | RESUME_PARTS
OF_ANY_JOB = MODEL | PARTS | SPECIAL

# What a job writes at each step besides its model.
DATA = _set(
    "feature features feat feats embedding embeddings embeds emb cache cached latent latents"
    " pred preds prediction predictions logits probs output outputs activation activations acts"
    " grad grads gradient gradients buffer replay rollout rollouts trajectory trajectories"
    " sample samples result results metrics stats history log logs losses scores labels"
    " data dataset tokens mask masks images attn indices"
)
INPUT = _set("pretrained init initial")  # what a job starts from, and did not write
# A number after one of these tells things apart, and does not count saves.
IDENTITY = _set(
    "fold cv split seed trial run rank shard part chunk slice layer block expert head client agent"
    " member ensemble adapter task domain class subject subj patient group level scale"
)
MANY = _set("folds kfold cv seeds shards ranks layers ensemble members")  # as a directory's name
PIECE = _set("rank shard part tp pp mp dp gpu worker")  # of one save, written by many
METRIC = _set(
    "loss acc accuracy score reward error err val valid validation test train dev eval metric"
    " auc auroc bleu ppl wer cer mse rmse mae psnr ssim iou miou map dice fid f top"
)
SETTING = _set(
    "lr wd decay alpha beta gamma lambda lam eps epsilon sigma tau temp temperature dropout drop p"
    " momentum ratio rate sparsity noise scale frac fraction margin threshold v"
)
# `n_step_3` and `warmup_step_500` are settings.
NOT_COUNTING = re.compile(
    r"(?<![a-z])(?:n|num|max|min|total|warmup|lr|decay|multi|time|accum|sampling)[-_]?"
    r"(?:step|iter|epoch)[-_=]?\Z",
    re.IGNORECASE,
)

# Never a save that this format reads, so never opened. Backups and temporary files among them.
OTHER_SUFFIXES = _set(
    "png jpg jpeg gif svg webp bmp tif tiff pdf mp4 avi webm wav mp3 flac ply obj txt log out err"
    " md json jsonl csv tsv yaml yml toml xml html py ipynb sh npy npz parquet arrow onnx gguf"
    " tflite engine pb pbtxt index meta distcp msgpack gz bak bkp old orig tmp temp part partial"
    " lock md5 sha256 incomplete crdownload"
)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\x00-\x7f]+")


def of(text: str) -> list[str]:
    """`netG_ema` has three."""
    return [word.lower() for word in _WORD.findall(text)]
