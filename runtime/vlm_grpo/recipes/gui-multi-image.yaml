# GUI defect detection from before and after screenshots, graded by exact match. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
reward_funcs: [all_match, format]
prompts_per_step: 4
per_device_train_batch_size: 2
max_completion_length: 2048
max_steps: 1200
gradient_checkpointing: true
save_steps: 400
