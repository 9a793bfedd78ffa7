# All weights of Qwen3-VL-4B, sized for one GPU of 80 GB and 48 GB of host memory. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen3-VL-4B-Instruct
max_pixels: 1048576
max_prompt_length: 1536
max_completion_length: 1024
prompts_per_step: 16
gradient_checkpointing: true
offload_optimizer: true
