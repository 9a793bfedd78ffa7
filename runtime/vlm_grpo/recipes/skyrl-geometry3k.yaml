# Geometry3K on Qwen3-VL-8B in up to three turns with the calc_score tool, using SkyRL's settings.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
env: geometry3k
data_file_paths: hiyouga/geometry3k@train
val_file_paths: hiyouga/geometry3k@validation
max_turns: 3
max_prompt_length: 1024
skip_overlong_prompts: true
max_completion_length: 2048
max_episode_length: 8192  # SkyRL's 1024 leaves no room for a second turn after a long first turn
num_generations: 4
prompts_per_step: 128
prompts_per_update: 64
per_device_train_batch_size: 4
gradient_checkpointing: true
advantage_epsilon: 1.0e-6
loss_avg_mode: token
beta: 0
lr_scheduler_type: constant
weight_decay: 0.01
num_train_epochs: 6
eval_steps: 5
save_steps: 5
save_total_limit: 3
