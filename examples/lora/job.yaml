name: lora
workflow: fedavg
model: initial.safetensors
trainable: ["*lora_*"]  # only these tensors are transferred; the others are frozen
rounds: 3
min_sites: 2
config: {lr: 0.002, steps: 8}
