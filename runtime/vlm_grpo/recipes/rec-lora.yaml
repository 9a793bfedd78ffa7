# The rec recipe with LoRA and frozen vision modules.
recipe: rec
use_peft: true
lora_r: 64
lora_alpha: 128
learning_rate: 1.0e-5
freeze_vision_modules: true
