"""An accelerate loop, sharded by zeropp.

zeropp launch --num_gpus 2 docs/examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator

from zeropp.integrations import ZeroppPlugin

plugin = ZeroppPlugin(zero_stage=2, offload_optimizer_device="cpu")
accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)

torch.manual_seed(0)
inputs = torch.randn(256, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = torch.utils.data.DataLoader(dataset, batch_size=8)

model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(4):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = torch.nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
accelerator.save_state("output/accelerate_loop")
