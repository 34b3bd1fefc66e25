"""Evaluation of saliency maps and detections that are stored in files."""
