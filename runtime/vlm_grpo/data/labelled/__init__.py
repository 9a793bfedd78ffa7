"""Labelled images as labelling tools and spreadsheets save them: COCO, YOLO, CSV and a folder for each class."""
