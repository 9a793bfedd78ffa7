# Referring expressions on Qwen2.5-VL-3B, with VLM-R1's batch size for eight GPUs. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
task_type: rec
is_reward_customized_from_vlm_module: true
prompts_per_step: 16
max_completion_length: 2048
num_train_epochs: 2
gradient_checkpointing: true
save_steps: 100
