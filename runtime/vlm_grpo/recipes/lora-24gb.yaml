# Qwen3-VL-4B with LoRA, sized for one GPU of 24 GB. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen3-VL-4B-Instruct
use_peft: true
learning_rate: 1.0e-5
max_pixels: 1048576
max_prompt_length: 1536
max_completion_length: 1024
prompts_per_step: 8
gradient_checkpointing: true
