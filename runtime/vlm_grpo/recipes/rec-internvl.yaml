# The rec recipe on InternVL3-2B. Add --box_frame norm1000 for VLM-R1's InternVL annotations.
recipe: rec
model_name_or_path: OpenGVLab/InternVL3-2B-hf
max_anyres_num: 6
