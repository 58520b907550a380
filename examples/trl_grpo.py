"""TRL's GRPOTrainer, as it ships, training a LoRA adapter against a fleet. The model learns to answer in digits.

rollfleet up examples/trl_grpo.yaml    # prints ROLLFLEET_URL and ROLLFLEET_TOKEN
python examples/trl_grpo.py HuggingFaceTB/SmolLM2-135M-Instruct /tmp/trl-grpo

Kill an engine while it runs (`rollfleet status` shows their process ids), and TRL does not notice.
"""

import os
from urllib.parse import quote

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(model: str, output_dir: str, steps: int = 20, learning_rate: float = 1e-3) -> None:
    """MODEL is the one in the fleet's manifest, and OUTPUT_DIR lies in its sharedPaths."""
    # TRL can send a token only as the password in its URL.
    token = quote(os.environ["ROLLFLEET_TOKEN"], safe="")
    config = GRPOConfig(
        output_dir,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=os.environ["ROLLFLEET_URL"].replace("://", f"://trl:{token}@"),
        max_steps=steps,
        learning_rate=learning_rate,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=16,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        # A checkpoint holds the training arguments, and so the token.
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_list([{"prompt": f"A number above {number} is"} for number in range(100)])
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = GRPOTrainer(model, share_of_digits, config, prompts, peft_config=adapter)
    trainer.train()
    trainer.save_state()
    trainer.model.save_pretrained(output_dir)


if __name__ == "__main__":
    typer.run(train)
