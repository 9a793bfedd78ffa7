# Open-vocabulary detection, rewarded by AP with a penalty for extra boxes. Needs --data_file_paths.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
# VLM-R1's odLength template, followed by a request for the JSON that the reward reads.
# In VLM-R1, each row's question has to make that request.
question_template: |-
  First thinks about the reasoning process in the mind and then provides the user with the answer. The reasoning process and answer are enclosed within <think> </think> and <answer> </answer> tags, respectively, i.e., <think> reasoning process here </think><answer> answer here </answer>
  {Question}
  Answer with a JSON list of the form [{"bbox_2d": [x1, y1, x2, y2], "label": "name"}], or with None if there is no such object.
reward_funcs: [odLength, format]
prompts_per_step: 16
max_completion_length: 2048
num_train_epochs: 2
gradient_checkpointing: true
save_steps: 100
