# Clicking on a GUI element, rewarded for a point inside the element's box. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
question_template: |-
  Find the point on the screenshot to click for this instruction: {Question}
  Think briefly in <think> </think> tags. Then give exactly one point in <answer> </answer> tags, as {"point_2d": [x, y]}.
reward_funcs: [point, format]
reward_weights: [1, 0.2]
max_pixels: 2116800  # 1920 x 1080 is not scaled down, so small icons stay legible
prompts_per_step: 16
max_completion_length: 256
num_train_epochs: 2
gradient_checkpointing: true
save_steps: 100
