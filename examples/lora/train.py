"""LoRA on distilgpt2: each site fine-tunes adapters on its own text, and transfers only those.

In this directory, run:

    pip install -r requirements.txt
    python train.py init initial.safetensors
    fedmq init demo --sites a,b
    python train.py site /usr/share/common-licenses/GPL-3 demo/sites/a.kit &
    python train.py site /usr/share/common-licenses/Apache-2.0 demo/sites/b.kit &
    fedmq broker demo --job job.yaml --exit-when-done
    python train.py test /usr/share/common-licenses/MPL-2.0 demo/jobs/lora/model.safetensors

Every site loads the same base model by name.
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedmq

BASE_MODEL = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEQUENCE_LENGTH = 64
BATCH_SIZE = 2


def create_network():
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE_MODEL), config).to(DEVICE)


def load_sequences(path):
    text = " ".join(Path(path).read_text(encoding="utf-8").split())
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    return tokens[0].unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH).to(DEVICE)


def save_initial_model(model_path):
    fedmq.save(create_network().state_dict(), model_path)


def run_site(text_path, kit):
    sequences = load_sequences(text_path)
    network = create_network().train()
    adapters = {name: value for name, value in network.named_parameters() if value.requires_grad}
    with fedmq.Worker(kit) as worker:
        for task in worker:
            network.load_state_dict(fedmq.to_torch(task.params), strict=False)
            optimizer = torch.optim.AdamW(adapters.values(), task.config["lr"])
            for _ in range(task.config["steps"]):
                batch = sequences[torch.randint(len(sequences), [BATCH_SIZE])]
                optimizer.zero_grad()
                loss = network(batch, labels=batch).loss
                loss.backward()
                optimizer.step()
            task.reply(adapters, weight=len(sequences), metrics={"loss": loss})
            byte_count = sum(array.nbytes for array in task.params.values())
            print(f"round {task.round}: {len(task.params)} tensors, {byte_count} bytes each way")


@torch.no_grad()
def evaluate_model(text_path, model_path):
    sequences = load_sequences(text_path)[:16]
    network = create_network().eval()
    base_loss = network(sequences, labels=sequences).loss
    network.load_state_dict(fedmq.to_torch(fedmq.load(model_path)))
    print(f"loss {base_loss:.3f} before, {network(sequences, labels=sequences).loss:.3f} after")


if __name__ == "__main__":
    commands = {"init": save_initial_model, "site": run_site, "test": evaluate_model}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
