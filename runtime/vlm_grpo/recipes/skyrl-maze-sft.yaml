# skyrl-maze with tuple actions and a format reward, for a model fine-tuned on mazes. Needs --model_name_or_path.
recipe: skyrl-maze
model_name_or_path: null
env_config: {actions: tuple, format_weight: 0.2}
max_turns: 15
temperature: 0.7
beta: 0
