# Qwen3-VL-8B with QLoRA, sized for one GPU of 16 GB. Needs bitsandbytes and --data_file_paths.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
use_peft: true
load_in_4bit: true
learning_rate: 1.0e-5
max_pixels: 262144
max_prompt_length: 512
max_completion_length: 1024
prompts_per_step: 8
gradient_checkpointing: true
