# The 9x9 maze on Qwen3-VL-8B, with keyword actions and only the task's reward, using SkyRL's settings. Needs no data.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
env: maze
data_file_paths: generated@256
val_file_paths: generated@64
max_turns: 18
max_prompt_length: 2048
max_completion_length: 1024
max_episode_length: 9216  # SkyRL's limit of 8192 input tokens, plus one last reply
num_generations: 8
prompts_per_step: 32
prompts_per_update: 16
per_device_train_batch_size: 4
gradient_checkpointing: true
advantage_epsilon: 1.0e-6
loss_avg_mode: token
beta: 0.005
lr_scheduler_type: constant
weight_decay: 0.01
num_train_epochs: 20
eval_steps: 10
save_steps: 10
save_total_limit: 3
