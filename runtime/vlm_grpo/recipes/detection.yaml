# Open-vocabulary detection, with AP scaled down for surplus boxes. Bring --data_file_paths.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
task_type: odLength
reward_funcs: [odLength, format]
prompts_per_step: 16
max_completion_length: 2048
num_train_epochs: 2
gradient_checkpointing: true
save_steps: 100
