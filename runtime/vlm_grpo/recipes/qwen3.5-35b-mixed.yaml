# XTuner's mixed-data recipe for Qwen3.5-35B-A3B. Needs several GPUs, and a meta file in --data_file_paths.
model_name_or_path: Qwen/Qwen3.5-35B-A3B
chat_template_kwargs: {enable_thinking: true}
freeze_vision_modules: true
nproc_per_node: 8
engine: fsdp
use_vllm: true
vllm_tensor_parallel_size: 2
num_train_epochs: 15
prompts_per_step: 256
num_generations: 8
max_prompt_length: 2048
skip_overlong_prompts: true
max_completion_length: 8192
temperature: 1.0
reward_funcs: xtuner_dapo
reward_function_kwargs: {max_response_length: 8192, overlong_buffer_length: 4096, overlong_penalty_factor: 1.0}
advantage_epsilon: 1.0e-8
loss_avg_mode: token
epsilon: 0.2
epsilon_high: 0.28
clip_ratio_dual: 10.0
log_prob_diff_min: -20.0
log_prob_diff_max: 20.0
beta: 0
rollout_is_level: token
rollout_is_mode: both
rollout_is_threshold: [5, 0.5]
rollout_is_mask_threshold: [5, 0.5]
rollout_is_veto_threshold: [20, 0]
fp32_lm_head: true
routing_replay: true
optimizer_steps: 8
pack_max_length: 32768
logprob_chunk_size: 512
gradient_checkpointing: true
learning_rate: 1.0e-6
lr_scheduler_type: constant
adam_beta1: 0.9
adam_beta2: 0.999
weight_decay: 0.1
max_grad_norm: 1.0
hf_interval: 15
