"""LoRA through Hugging Face's Trainer, at stage 3.

zeropp launch --num_gpus 2 docs/examples/trainer_lora.py [--model NAME_OR_FOLDER]
"""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from zeropp.integrations import TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
name = parser.parse_known_args()[0].model

# The arguments come first: they make from_pretrained shard the model as it loads.
args = TrainingArguments(
    output_dir="output/trainer_lora",
    per_device_train_batch_size=2,
    learning_rate=3e-3,
    num_train_epochs=4,
    logging_strategy="epoch",
    save_strategy="no",
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 3},
    },
)
model = AutoModelForCausalLM.from_pretrained(name)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

tokens = AutoTokenizer.from_pretrained(name)("to be or not to be, that is the question")
dataset = [{"input_ids": tokens.input_ids, "labels": tokens.input_ids}] * 16

trainer = Trainer(model=model, args=args, train_dataset=dataset)
trainer.train()
trainer.save_model()
