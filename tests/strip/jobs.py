"""Real trainers with Adam, in one process: `python jobs.py`, then a line of JSON for each call."""

import hashlib
import json
import os
import socket
import sys
from pathlib import Path

import deepspeed
import peft
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

WIDTH = 64


def digest(tensors):
    raw = (tensors[name].detach().float().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(raw)).hexdigest()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 64}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))


def linear():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def batch(step):
    return torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(step))


def engine(model):
    if not torch.distributed.is_initialized():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        os.environ.update(MASTER_PORT=port, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler
        deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**4},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def with_trainer(path, until, lora):
    seen, model = {}, llama()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))

    class Watch(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen[state.global_step] = digest(model.state_dict())

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    arguments = hf.TrainingArguments(
        path, max_steps=until, save_steps=2, lr_scheduler_type="constant", **quiet
    )
    rows = torch.randint(64, (128, 4), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=any(Path(path).glob("checkpoint-*")) or None)
    return seen


def with_accelerate(path, until):
    AcceleratorState._reset_state(reset_partial_state=True)
    project = ProjectConfiguration(path, automatic_checkpoint_naming=True)
    accelerator, model, seen, done = Accelerator(cpu=True, project_config=project), linear(), {}, 0
    model, adam = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    if Path(path).exists():
        accelerator.load_state()
        done = int(next(iter(adam.state.values()))["step"])
    for step in range(done + 1, until + 1):
        accelerator.backward(model(batch(step)).pow(2).mean())
        adam.step()
        adam.zero_grad()
        if step % 2 == 0:
            project.iteration = step
            accelerator.save_state()
            seen[step] = digest(model.state_dict())
    return seen


def with_deepspeed(path, until):
    job, seen = engine(model := linear()), {}
    if Path(path).exists():
        job.load_checkpoint(path)
    for step in range(job.global_steps + 1, until + 1):
        job.backward(job(batch(step).bfloat16()).float().pow(2).mean())
        job.step()
        if step % 2 == 0:
            job.save_checkpoint(path)
            seen[step] = digest(model.state_dict())
    return seen


def train(kind, path, until):
    """Resumes by the trainer's own pick. Gives the weights' digest at each save that it made."""
    if kind in ("trainer", "lora"):
        return with_trainer(path, until, kind == "lora")
    return (with_accelerate if kind == "accelerate" else with_deepspeed)(path, until)


def load(kind, path, step):
    """The digest of the weights that the library's own loader gets."""
    if kind == "trainer":
        model = hf.AutoModelForCausalLM.from_pretrained(f"{path}/checkpoint-{step}")
    elif kind == "lora":
        model = peft.PeftModel.from_pretrained(llama(), f"{path}/checkpoint-{step}")
    elif kind == "accelerate":
        return digest(load_file(f"{path}/checkpoints/checkpoint_{step}/model.safetensors"))
    else:
        engine(model := linear()).load_checkpoint(path, f"global_step{step}", load_module_only=True)
    return digest(model.state_dict())


def pretrained(path):
    return digest(hf.AutoModelForCausalLM.from_pretrained(path).state_dict())


def in_engine(path):
    """The weights that a resume takes from DeepSpeed's own files, under ZeRO-1 or 2."""
    return digest(torch.load(path, weights_only=False)["module"])


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
